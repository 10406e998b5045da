"""The Python state that steps keep is played back or refused, and never silently wrong."""

import collections

import numpy as np
import ordinary
import pytest
import torch
from helpers import resume, signal_at
from sklearn.metrics import precision_recall_fscore_support
from stock import assert_like_stock, ours

from ipu_core.tasks.lightning.tape import Tape


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, count):
        self.sum += value * count
        self.count += count


class Notebook(ordinary.Plain):
    def on_train_epoch_start(self):
        self.meter, self.recent = Meter(), collections.deque(maxlen=9)

    def training_step(self, batch, batch_idx):
        self.split = "train"
        loss = super().training_step(batch, batch_idx)
        self.meter.update(loss.detach(), len(self.split))
        self.recent.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log_dict({"mean": self.meter.sum / self.meter.count, "recent": sum(self.recent) / 9})

    def on_validation_epoch_start(self):
        self.rows, self.totals, self.joined, self.array = 0, {"hits": 0}, torch.empty(0), np.array([])

    def score(self, logits, labels):
        self.split = "val"
        self.rows += len(labels)
        self.totals["hits"] += (logits.argmax(1) == labels).sum()
        self.joined = torch.cat([self.joined, logits[:, 0]])
        self.array = np.concatenate([self.array, np.max(logits.cpu().numpy(), axis=1)])
        self.latest = logits
        _, recall, _, _ = precision_recall_fscore_support(labels.cpu(), logits.argmax(1).cpu(), average="micro")
        self.log("val_recall", recall)

    def on_validation_epoch_end(self):
        values = self.rows, self.totals["hits"], self.joined.mean(), self.array.mean(), self.latest.mean()
        self.log_dict({f"val_{place}": float(each) for place, each in enumerate(values)})


def test_totals_meters_and_arrays(tmp_path):
    assert_like_stock(tmp_path / "unbroken", Notebook, ordinary.Images)
    with signal_at(Tape, "play", 7):
        assert ours(tmp_path / "run", Notebook, ordinary.Images, "epochs=1")[0].code == 143
    run = resume(tmp_path / "run", "--trust-code")
    for name in ("train_mean_epoch", "train_recent_epoch"):
        assert run.column(name) == run.at(tmp_path / "unbroken").column(name)[:1]


class Annealed(ordinary.Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.hparams.beta = batch_idx + 1

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.hparams.beta


class Freezing(ordinary.Plain):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net.eval()


class CountsInBuffer(ordinary.Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))

    def score(self, logits, labels):
        self.rows += len(labels)


class Looping(ordinary.Plain):
    def score(self, logits, labels):
        for place, each in enumerate(logits[0].numpy()):
            self.log(f"val_{place}", each)


class Printing(ordinary.Plain):
    def score(self, logits, labels):
        self.print(f"{logits.mean():.3f}")


class OwnBackward(ordinary.Plain):
    def backward(self, loss):
        (2 * loss).backward()


@pytest.mark.parametrize(
    ("kind", "code", "steps", "cause"),
    [
        (Annealed, 2, 1, "changed self.hparams.beta from 1 to 2"),
        (Freezing, 0, 2, "changed self.net.2.training from True to False"),
        (CountsInBuffer, 0, 2, "changes a buffer"),
        (Looping, 2, 0, f"needs its value at {__file__}"),
        (Printing, 2, 0, "formats a tensor"),
        (OwnBackward, 0, 2, "backward has no effect"),
    ],
)
def test_what_has_no_effect_is_named(kind, code, steps, cause, tmp_path, capsys):
    run, _ = ours(tmp_path, kind, ordinary.Images, "max_steps=2")
    assert (run.code, len(run.metrics) if (tmp_path / "metrics.jsonl").exists() else 0) == (code, steps)
    assert cause in capsys.readouterr().err
