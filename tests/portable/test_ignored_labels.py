"""Labels of -100 in fused micro batches, which torch 2.0's own rule for vmap takes for a class."""

import copy

import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, options, plain_call
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_they_add_no_loss_and_no_gradient(reduction, shape):
    def forward(self, x, y):
        losses = F.cross_entropy(self.layer(x).movedim(-1, 1), y, reduction=reduction)
        return poptorch.identity_loss(losses, "sum"), losses

    model = Forward(forward, layer=nn.Linear(5, 4))
    plain, x, y = copy.deepcopy(model), torch.randn(12, *shape, 5), torch.randint(4, (12, *shape))
    y[::3] = -100
    executor = poptorch.trainingModel(model, options(accumulation=3), poptorch.optim.SGD(model.parameters(), lr=0.1))
    expected = plain_call(plain, torch.optim.SGD(plain.parameters(), lr=0.1), x, y, micro_batches=3)
    assert_close(executor(x, y)[0], expected)
    assert executor._runtime_state() == {"fused_micro_batches": 3}
    assert_same_weights(model, plain)
