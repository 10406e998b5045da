"""What an IPU cannot do is refused by name, before training and in one message."""

import ordinary
import pytest
import torch
from helpers import TINY_DATA, Run
from ordinary import L
from stock import ours
from torch.nn import functional as F


class Clipping(L.Callback):
    def on_after_backward(self, trainer, module):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)


class Everything(ordinary.Autoencoder):
    def training_step(self, batch, batch_idx):
        return self._error(batch) * self.trainer.current_epoch

    def validation_step(self, batch, batch_idx):
        if self.global_step % 2:
            self.log("val_loss", self._error(batch))

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_callbacks(self):
        return [Clipping()]

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def test_all_problems_come_in_one_message(tmp_path, capsys):
    swa = "+callbacks.swa={_target_:pytorch_lightning.callbacks.StochasticWeightAveraging,swa_lrs:0.1}"
    assert ours(tmp_path / "run", Everything, None, swa)[0].code == 2
    errors = capsys.readouterr().err
    causes = ["self.trainer.current_epoch", "self.global_step", "on_before_optimizer_step", "Clipping", "Adagrad"]
    assert [each for each in [*causes, "StochasticWeightAveraging", f"{__file__}:"] if each not in errors] == []
    assert "Traceback" not in errors and not (tmp_path / "run/metrics.jsonl").exists()


class FirstFew(ordinary.Autoencoder):
    def __init__(self):
        super().__init__()
        self.samples = []

    def validation_step(self, batch, batch_idx):
        if len(self.samples) < 2:
            self.samples.append(batch[0])


class Unfreezing(ordinary.Autoencoder):
    def on_train_epoch_start(self):
        self.head.requires_grad_(self.current_epoch > 0)


class Misspelt(ordinary.Autoencoder):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_los"}


class TwoOptimizers(ordinary.Autoencoder):
    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in (self.layers, self.head)]


class LogsMany(ordinary.Autoencoder):
    def validation_step(self, batch, batch_idx):
        self.log("val_pixels", batch[0].mean(0))


class Skipping(ordinary.Autoencoder):
    def on_train_batch_start(self, batch, batch_idx):
        return -1


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (FirstFew, [], "changes self.samples and looks at it"),
        (Unfreezing, [], "changed requires_grad of head.weight"),
        (Misspelt, [], "monitors 'val_los', but the module logged"),
        (TwoOptimizers, [], "multiple optimizers"),
        (LogsMany, [], "logs val_pixels, which must be one number"),
        (Skipping, [], "cannot cut an epoch short"),
        (ordinary.Autoencoder, ["schedule=cosine"], "Add schedule=own"),
        (ordinary.Autoencoder, ["optimizer=adam"], "Add optimizer=own"),
        (ordinary.Autoencoder, ["schedule.warmup_steps=2"], "a warm-up must be part of that"),
    ],
)
def test_refusals(kind, settings, cause, tmp_path, capsys):
    assert ours(tmp_path, kind, None, *settings)[0].code == 2
    errors = capsys.readouterr().err
    assert cause in errors and "Traceback" not in errors


class Doubled(L.LightningModule):
    def __init__(self, channels, image_size, classes):
        super().__init__()
        self.linear = torch.nn.Linear(channels * image_size**2, classes)

    def forward(self, images):
        return self.linear(images.flatten(1))

    def training_step(self, batch, batch_idx):
        return 2 * F.cross_entropy(self(batch[0]), batch[1])


class Branching(Doubled):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) if self.current_epoch else None


def test_a_classifiers_own_steps_run_where_they_can(tmp_path, capsys):
    settings = [*TINY_DATA, "trainer=lightning", "max_steps=1"]
    own = Run(tmp_path / "own", *settings, f"model._target_={__name__}.Doubled")
    assert "own loss is not used" not in capsys.readouterr().err
    plain = Run(tmp_path / "plain", *settings, f"model._target_={__name__}.Branching")
    assert "own loss is not used" in capsys.readouterr().err
    assert own.summary["train_loss"] == pytest.approx(2 * plain.summary["train_loss"])
