"""A module's schedulers, metrics, lists and callbacks go on after a stop as if there had been none."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import ordinary
import pytest
import torch
from helpers import Run, assert_close, resume, signal_at
from ordinary import L
from stock import ours, overrides, pair

from ipu_core.tasks.lightning.tape import Tape

TIMED = ("samples_per_second", "step_seconds", "data_wait_share")
CONTROLS = ["ema.decay=0.7", "monitor=val/loss", "early_stopping.patience=3", "+model.dropout=0.2", "epochs=40"]


def assert_same_bits(run, unbroken):
    assert run.code == 0
    for each in ("metrics", "summary"):
        lines = [getattr(x, each) if each == "metrics" else [x.summary] for x in (run, unbroken)]
        kept = ("val_", "test_", "train_loss", "st", "best_") if each == "summary" else ("",)
        chosen = [[{k: x[k] for k in x if k.startswith(kept) and k not in TIMED} for x in part] for part in lines]
        assert chosen[0] == chosen[1]
    assert (run.folder / "model.safetensors").read_bytes() == (unbroken.folder / "model.safetensors").read_bytes()


class Noisy(ordinary.Autoencoder):
    """It draws in validation too, and Lightning's own callback stops it."""

    def _error(self, batch):
        return super()._error((batch[0] + torch.randn_like(batch[0]) / 4, batch[1]))

    def configure_callbacks(self):
        return L.callbacks.EarlyStopping("train_loss_epoch", min_delta=9, patience=2)


# An epoch plays 12 batches of training and 6 of validation, and a signal may come in either.
@pytest.mark.parametrize(
    ("kind", "data", "settings", "moments"),
    [
        (*pair("Classifier"), CONTROLS, [5, 9, 20, 30]),
        (*pair("Regressor"), ["evaluation.every_steps=8", "monitor=val_rmse"], [10, 12, 7]),
        (Noisy, None, [], [22, 10]),
    ],
)
def test_signals_in_training_and_validation(kind, data, settings, moments, tmp_path):
    unbroken, _ = ours(tmp_path / "unbroken", kind, data, *settings)
    folder = tmp_path / "run"
    for number, moment in enumerate(moments):
        with signal_at(Tape, "play", moment):
            run = resume(folder, "--trust-code") if number else ours(folder, kind, data, *settings)[0]
        assert run.code == 143
    assert_same_bits(resume(folder, "--trust-code"), unbroken)
    assert unbroken.summary.get("stopped_early", False) == (kind is not ordinary.Regressor)
    assert len(set(unbroken.column("lr"))) > 2


def test_a_run_that_lightning_stopped_stays_stopped_after_a_kill_at_its_end(tmp_path):
    run, _ = ours(tmp_path, Noisy)
    steps = run.summary["steps"]
    (tmp_path / "summary.json").write_text(json.dumps({**run.summary, "status": "running", "stopped_early": None}))
    (tmp_path / "model.safetensors").unlink()
    assert resume(tmp_path, "--trust-code").code == 0
    assert (run.summary["steps"], run.summary["stopped_early"]) == (steps, True) == (36, True)


def test_a_run_cut_by_max_steps_can_be_made_longer(tmp_path):
    unbroken, _ = ours(tmp_path / "unbroken", *pair("Regressor"))
    assert ours(tmp_path / "run", *pair("Regressor"), "max_steps=17")[0].code == 0
    run = resume(tmp_path / "run", "--trust-code", "max_steps=null")
    assert_close(run.weights, unbroken.weights, 0)
    assert run.column("train_median_epoch") == unbroken.column("train_median_epoch")


@pytest.mark.long
def test_kills_at_random_moments(tmp_path):
    settings = [*overrides(*pair("Classifier")), *CONTROLS, "early_stopping.patience=12", "checkpoint.every_steps=5"]
    unbroken, folder, moments = Run(tmp_path / "unbroken", *settings), tmp_path / "run", random.Random(0)
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1]), *sys.path])
    first = [["train", *settings, f"hydra.run.dir={folder}"]]
    lines = 0
    for arguments in itertools.chain(first, [["resume", str(folder), "--trust-code"]] * 4):
        with mock.patch.dict(os.environ, PYTHONPATH=paths):
            process = subprocess.Popen([sys.executable, "-m", "ipu_core", *arguments], cwd=tmp_path)
        wanted, file = lines + moments.randint(10, 30), folder / "metrics.jsonl"
        while process.poll() is None and (lines := file.read_bytes().count(b"\n") if file.exists() else 0) < wanted:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert_same_bits(resume(folder, "--trust-code"), unbroken)
    assert unbroken.summary["stopped_early"]


class KeepsGroups(ordinary.Autoencoder):
    def __init__(self):
        super().__init__()
        self.groups = [{"params": list(self.head.parameters()), "epochs": 0}]

    def on_train_epoch_end(self):
        self.groups[0]["epochs"] += 1
        self.log("size", self.groups[0]["epochs"] * sum(each.norm() for each in self.groups[0]["params"]))


def test_a_list_of_the_modules_weights_still_follows_them(tmp_path):
    unbroken, _ = ours(tmp_path / "unbroken", KeepsGroups, None, "epochs=2")
    with signal_at(Tape, "play", 22):
        assert ours(tmp_path / "run", KeepsGroups, None, "epochs=2")[0].code == 143
    assert_same_bits(resume(tmp_path / "run", "--trust-code"), unbroken)
