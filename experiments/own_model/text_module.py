"""The same model and loss as a whole LightningModule."""

import pytorch_lightning as pl
import torch
from text import Transformer, next_character


class TextModule(Transformer, pl.LightningModule):
    def training_step(self, batch, batch_idx):
        scores = next_character(self, batch)
        self.log("train_accuracy", scores["accuracy"].mean())
        return scores["loss"].mean()

    def validation_step(self, batch, batch_idx):
        self.log_dict({f"val_{name}": values.mean() for name, values in next_character(self, batch).items()})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)
