"""`experiment=lightning_minimal` in stock Lightning, with a stock DataLoader: `stock_lightning.py FOLDER [EPOCHS]`.

It shares no code with the package. Its images are ready in memory, which is quicker than the usual transforms.
"""

from __future__ import annotations

import gzip
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def read(folder: str, split: str) -> TensorDataset:
    def values(name: str, header: int) -> Tensor:
        content = gzip.decompress(Path(folder, f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    return TensorDataset(values("images-idx3", 16).view(-1, 1, 28, 28) / 255, values("labels-idx1", 8).long())


def convolution(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3))


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        head = nn.Flatten(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10), nn.LogSoftmax(1)
        self.parts = nn.Sequential(convolution(1), convolution(32), *head)

    def training_step(self, batch: Any) -> Tensor:
        return nn.functional.nll_loss(self.parts(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("val_accuracy", (self.parts(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(folder: str, epochs: str = "3") -> None:
    pl.seed_everything(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=int(epochs), num_sanity_val_steps=0, **quiet)
    trainer.fit(Classifier(), DataLoader(read(folder, "train"), 16, shuffle=True), DataLoader(read(folder, "t10k"), 16))
    print(trainer.callback_metrics["val_accuracy"].item())


if __name__ == "__main__":
    main(*sys.argv[1:])
