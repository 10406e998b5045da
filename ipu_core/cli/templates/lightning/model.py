"""An ordinary LightningModule. It imports nothing of ipu-core."""

from typing import Any, Sequence

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Classifier(pl.LightningModule):
    """conf/model/classifier.yaml gives the arguments."""

    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        # A pipeline shares out `layers` among its IPUs, and puts `head` on the last.
        self.layers = nn.Sequential(
            nn.Sequential(nn.Linear(2, width), nn.ReLU()),
            nn.Sequential(nn.Linear(width, width), nn.ReLU()),
        )
        self.head = nn.Linear(width, 3)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.layers(points))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        points, arms = batch
        return F.cross_entropy(self(points), arms)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        points, arms = batch
        logits = self(points)
        self.log("val_loss", F.cross_entropy(logits, arms))
        self.log("val_accuracy", (logits.argmax(dim=1) == arms).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)]
