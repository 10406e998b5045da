"""What `self.trainer` tells a module's and a DataModule's hooks."""

import ordinary
import torch
from ordinary import L
from stock import assert_like_stock

from ipu_core.lightning_objects import new_trainer


class Augmented(ordinary.Images):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0] = batch[0] * (2 if self.trainer.training else 1)
        return batch


class Counting(ordinary.Plain):
    """As Lightning's GLUE tutorial."""

    def setup(self, stage):
        trainer = self.trainer
        if stage == "fit":
            batches = len(trainer.datamodule.train_dataloader())
            self.steps = batches // trainer.accumulate_grad_batches * trainer.max_epochs
            assert self.steps == trainer.estimated_stepping_batches

    def on_train_epoch_end(self):
        self.log("rows", float(len(self.trainer.train_dataloader.dataset) + len(self.trainer.val_dataloaders.dataset)))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_the_runs_length_and_stage(tmp_path):
    assert_like_stock(tmp_path, Counting, Augmented)


def test_a_trainer_needs_no_earlier_import(monkeypatch):
    monkeypatch.delattr(L.plugins, "environments", raising=False)
    assert new_trainer(L, None, accelerator="cpu").world_size == 1
