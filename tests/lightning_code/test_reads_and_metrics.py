"""Reads beside in-place operations, and metrics that the module does not hold."""

import ordinary
import torchmetrics
from stock import assert_like_stock

ACCURACY = torchmetrics.Accuracy(task="multiclass", num_classes=4)


class Reading(ordinary.Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss.item())
        return loss

    def score(self, logits, labels):
        self.log("val_global", ACCURACY(logits, labels))
        self.log("val_new", torchmetrics.Recall(task="multiclass", num_classes=4).to(self.device)(logits, labels))


def test_like_stock(tmp_path):
    assert_like_stock(tmp_path, Reading, ordinary.Images)
