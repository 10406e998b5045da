"""`IPUStrategy(autoreport=True)` in a user's own Lightning script."""

import re

import pytorch_lightning as pl
import torch
from helpers import assert_same_weights, options
from torch import nn

from ipu_core.portable import poptorch
from ipu_core.portable.lightning import IPUStrategy

ROWS, WIDTH = 2048, 64  # So an activation is half a MiB.


class Staged(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, WIDTH))
        self.third = poptorch.BeginBlock(nn.Linear(WIDTH, 1), ipu_id=1)

    def training_step(self, batch, batch_idx):
        kept = poptorch.recomputationCheckpoint(self.first(batch[0]))
        return poptorch.identity_loss(self.third(self.second(kept)).square(), "mean")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(**settings):
    torch.manual_seed(0)
    module, data = Staged(), torch.utils.data.TensorDataset(torch.randn(3 * ROWS, WIDTH))
    strategy = IPUStrategy(training_opts=options(accumulation=3), **settings)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = pl.Trainer(accelerator="ipu", devices=1, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(data, ROWS))
    return module


def test_the_page_follows_the_scripts_blocks_and_checkpoints_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "{}")
    assert_same_weights(fit(autoreport=True, autoreport_dir=tmp_path), fit(), 0)
    page = (tmp_path / "execution_report.html").read_text(encoding="utf-8")
    # Three micro batches, each with the stage's input and the checkpoint.
    assert re.findall(r"stash: ([\d.]+) MiB", page) == ["3.0", "0.0"]
    assert "Execution report: Staged" in page and page.count("micro batch 3: forward") == 2
