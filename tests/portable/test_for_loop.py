import logging

import pytest
import torch
from helpers import Forward, assert_close, infer, options
from torch import nn

from ipu_core.portable import poptorch


def test_a_loop_captures_nests_and_is_traced_once():
    traced = []

    def forward(self, x, step):
        doubled = 2 * step

        def inner(total, count):
            traced.append(1)
            total += doubled.view(1) * self.weight
            return [total, count + 1]

        total, count = poptorch.for_loop(3, lambda *both: poptorch.for_loop(4, inner, list(both)), [x, torch.tensor(0)])
        return total + doubled.view(1), count, x

    model = Forward(forward, weight=nn.Parameter(torch.tensor([0.5])))
    results = poptorch.inferenceModel(model, options(2))(torch.zeros(2), torch.tensor([1.0, 10.0]))
    assert [each.tolist() for each in results] == [[14, 140], [12, 12], [0, 0]]
    assert traced == [1]


def test_a_loop_carries_int32_and_returns_values_of_its_own():
    def forward(self, x):
        count, old = poptorch.for_loop(2, lambda count, _: [count.int() + 1, self.total], [x, self.total])
        self.total.add_(1)
        return count, old

    model = Forward(forward)
    model.register_buffer("total", torch.zeros(1))
    assert poptorch.inferenceModel(model)(torch.zeros(1, dtype=torch.int32)) == (2, 0)


def test_a_loop_of_convolutions():
    convolution, x = nn.Conv2d(3, 3, 3, padding=1), torch.randn(2, 3, 5, 5)
    model = Forward(lambda self, x: poptorch.for_loop(2, self.conv, [self.conv(x)])[0].view(-1), conv=convolution)
    assert_close(poptorch.inferenceModel(model)(x), convolution(convolution(convolution(x))).view(-1).detach())


def test_what_a_loop_refuses():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="list of tensors"):
        infer(lambda x: poptorch.for_loop(2, torch.sin, x), x)
    with pytest.raises(poptorch.Error, match="like its inputs"):
        infer(lambda x: poptorch.for_loop(2, torch.sum, [x]), x)
    with pytest.raises(poptorch.Error, match="no tensor from outside"):
        infer(lambda x: poptorch.for_loop(2, lambda y: y + x.add_(1), [x]), x)
    with pytest.raises(poptorch.Error, match="only in an inference model"):
        poptorch.trainingModel(Forward(lambda _, x: poptorch.for_loop(2, torch.sin, [x]), unused=nn.Linear(1, 1)))(x)


def test_on_the_host_a_loop_runs_once_and_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        assert poptorch.for_loop(5, lambda x: x + 1, [torch.zeros(1)]) == [1]
    assert "only once" in caplog.text
