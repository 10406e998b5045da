"""A small CNN under Lightning, on one IPU or replicated."""

import argparse

import fashion
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


def convolution(channels):
    return nn.Sequential(nn.Conv2d(channels, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        head = nn.Flatten(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10), nn.LogSoftmax(1)
        self.parts = nn.Sequential(convolution(1), convolution(32), *head)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.nll_loss(self.parts(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        return (self.parts(images).argmax(1) == labels).float()

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("accuracy", outputs.mean())  # A step runs on the IPU, so only a hook can log.

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()

    pl.seed_everything(1)
    trainer = pl.Trainer(
        accelerator="ipu", devices=args.replicas, max_epochs=args.epochs, logger=False, enable_checkpointing=False
    )
    training = DataLoader(fashion.load("train", args.samples), batch_size=16, shuffle=True)
    trainer.fit(Classifier(), training, DataLoader(fashion.load("val"), batch_size=10))
    print(f"Validation accuracy: {trainer.callback_metrics['accuracy']:.3f}")
