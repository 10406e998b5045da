"""Class weights in a step's cross entropy."""

import ordinary
import pytest
import torch
from stock import assert_like_stock
from torch.nn import functional as F

from ipu_core.tasks.lightning.class_weights import ClassWeights

WEIGHTS = torch.tensor([1, 2, 0, 0.5])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("loss", "more"), [(F.cross_entropy, {}), (F.cross_entropy, {"label_smoothing": 0.2}), (F.nll_loss, {})]
)
def test_it_is_torchs_loss(loss, more, reduction):
    arguments = torch.randn(5, 4, 3), torch.randint(4, (5, 3)), WEIGHTS
    with ClassWeights():
        found = loss(*arguments, ignore_index=1, reduction=reduction, **more)
    torch.testing.assert_close(found, loss(*arguments, ignore_index=1, reduction=reduction, **more))


class Weighted(ordinary.Plain):
    def __init__(self):
        super().__init__()
        self.criterion = torch.nn.CrossEntropyLoss(WEIGHTS + 1)

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch[0]), batch[1])


def test_in_a_run(tmp_path):
    assert_like_stock(tmp_path, Weighted, ordinary.Images)
