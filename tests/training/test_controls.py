"""The monitored score, early stopping, the average of the weights, and evaluation within an epoch."""

import json
import math
import random
import signal
import sys
import types
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, resume, signal_at
from pytorch_lightning.callbacks import EarlyStopping as LightningsEarlyStopping
from safetensors.torch import load_file
from test_resume import EVERY_RANDOM_THING, assert_same_run, stop_a_process
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel

from ipu_core.cli import main
from ipu_core.config import schema
from ipu_core.trainers.averaging import WeightAverage
from ipu_core.training import run as running
from ipu_core.training.callbacks.early_stopping import EarlyStopping
from ipu_core.training.loop import Loop

TRAINERS = ["poptorch", "lightning", *(["tensorflow"] if find_spec("tensorflow") else [])]
SMALL = [*TINY_DATA, "data.train_samples=96", "epochs=2"]  # Three steps an epoch.
# Batch norm in two replicas, and half weights that are rounded stochastically. Three calls an epoch.
HALF = [*SMALL, "precision=fp16_sr", "ipu.replicas=2", "ipu.micro_batch=8", "ipu.device_iterations=2", "data.flip=true"]
EMA = "ema.decay=0.75"
# The loss falls, so by this measure every evaluation but the first is worse.
STOPPING = ["monitor=train_loss", "monitor_mode=max", "early_stopping.patience=2", "early_stopping.min_delta=1"]


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(running, "draw_curves", lambda metrics: b"")


def checkpoint(run, step, file="model"):
    return load_file(run.folder / "checkpoints" / f"step_{step:08d}" / f"{file}.safetensors")


def evaluated(run, capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", str(run.folder), "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_average_is_scored_and_saved_and_leaves_training_alone(trainer, tmp_path, capsys):
    common = [*HALF, f"trainer={trainer}", "checkpoint.every_steps=2", "checkpoint.keep=9", "data.test_samples=9"]
    plain, run = Run(tmp_path / "plain", *common), Run(tmp_path / "run", *common, EMA, "monitor=val/loss")
    assert run.code == 0 and run.column("train_loss") == plain.column("train_loss")
    assert run.column("val_loss") != plain.column("val_loss")

    state, calls = checkpoint(run, 12, "state"), [checkpoint(plain, step) for step in range(2, 13, 2)]
    shares = [0.75**5, *(0.25 * 0.75**age for age in range(4, -1, -1))]
    assert any("running_var" in name for name in run.weights)
    for name, saved in run.weights.items():
        if saved.is_floating_point():
            average = state[f"ema/average/{name}"]
            assert_close(average, sum(x * call[name].double() for x, call in zip(shares, calls)).float(), 1e-6)
            assert torch.equal(saved, average.to(plain.weights[name].dtype))
            assert torch.equal(state[f"ema/raw/{name}"], plain.weights[name])
    assert_close(checkpoint(run, 12), run.weights, 0)
    assert evaluated(run, capsys)["val_loss"] == run.summary["val_loss"]
    assert evaluated(run, capsys, "--split", "test")["test_loss"] == run.summary["test_loss"]
    assert run.summary["best_checkpoint"] == f"step_{6 + 6 * np.argmin(run.column('val_loss')):08d}"

    # The fifth notice is of the first validation batch, when the model holds the average.
    with signal_at(Loop, "notify", 5):
        stopped = Run(tmp_path / "stopped", *common, EMA, "monitor=val/loss")
    assert stopped.summary["last_checkpoint"] == "step_00000006_unscored"
    assert_same_run(resume(stopped.folder), run)


def test_the_average_is_torchs():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    theirs = AveragedModel(model, avg_fn=lambda old, new, count: 0.9 * old + 0.1 * new, use_buffers=True)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    ours, optimizer = WeightAverage(model), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(8):
        optimizer.zero_grad()
        F.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 4)).backward()
        optimizer.step()
        ours.update(0.9)
        theirs.update_parameters(model[:])
    raw = {name: each.clone() for name, each in model.state_dict().items()}
    expected = {**raw, **theirs.module.state_dict(), "1.num_batches_tracked": torch.tensor(8)}
    assert_close(ours.weights(), expected, 1e-6)
    assert_close(dict(model.state_dict()), raw, 0)
    assert not [key for key in ours.state_dict() if "/3." in key]


@pytest.mark.lax
def test_an_average_in_an_emulated_format_is_saved_as_it_was_scored(tmp_path, capsys):
    run = Run(tmp_path, *SMALL, *TINY_VIT, "model.layers=1", "precision=bf16_sr", "epochs=1", EMA)
    state = checkpoint(run, 3, "state")
    assert_close(run.weights, {name: state[f"ema/average/{name}"].bfloat16().float() for name in run.weights}, 0)
    assert evaluated(run, capsys)["val_loss"] == run.summary["val_loss"]


@pytest.mark.parametrize("trainer", [each for each in TRAINERS if each != "lightning"])
def test_evaluations_within_an_epoch_leave_training_alone(trainer, tmp_path):
    common = [*EVERY_RANDOM_THING, f"trainer={trainer}", "data.train_samples=128", "epochs=2"]
    plain, run = Run(tmp_path / "plain", *common), Run(tmp_path / "run", *common, "evaluation.every_steps=5")
    scores = {line["step"]: line["val_loss"] for line in run.metrics if "val_loss" in line}
    assert list(scores) == [6, 8, 10, 16] and [scores[8], scores[16]] == plain.column("val_loss")
    assert run.column("train_loss") == plain.column("train_loss")
    assert run.summary["train_loss"] == plain.summary["train_loss"]
    assert_close(run.weights, plain.weights, 0)
    with signal_at(Loop, "data_arrived", 3):
        stopped = Run(tmp_path / "stopped", *common, "evaluation.every_steps=5")
    assert stopped.summary["last_checkpoint"] == "step_00000006_unscored"
    assert_same_run(resume(stopped.folder), run)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_run_stops_where_lightnings_callback_would(mode):
    draws = random.Random(mode)
    for _ in range(100):
        patience, margin = draws.randint(1, 4), draws.choice([0, 0.25, 1])
        ours = EarlyStopping(schema.EarlyStopping(patience, margin))
        theirs = LightningsEarlyStopping("score", margin, patience, mode=mode, check_finite=False)
        loop, stops = mock.Mock(), False
        while not stops:
            value = draws.choice([math.nan, *np.arange(0, 4, 0.25).tolist()])
            loop.totals = types.SimpleNamespace(monitored={"score": "score", "mode": mode, "value": value})
            ours.on_evaluation_end(loop, {})
            stops = theirs._evaluate_stopping_criteria(torch.tensor(value))[0]
            assert loop.request_stop.called == stops


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_that_stopped_early_goes_on_only_with_more_patience(trainer, tmp_path, capsys):
    run = Run(tmp_path, *SMALL, *STOPPING, EMA, "epochs=9", f"trainer={trainer}")
    ended = ("finished", True, 9, {"score": "train_loss", "mode": "max"})

    def ending():
        return tuple(run.summary[name] for name in ("status", "stopped_early", "steps", "monitor"))

    assert run.code == 0 and ending() == ended
    printed, weights = capsys.readouterr().out, (tmp_path / "model.safetensors").read_bytes()
    assert "not improved by more than 1 for 2 evaluations" in printed and "Stopped early, after 9 steps" in printed
    assert resume(tmp_path).code == 0 and "raise its early_stopping.patience" in capsys.readouterr().out
    assert resume(tmp_path, "ema.decay=0.5").code == 2
    for idle in ("epochs=20", "early_stopping.patience=1"):
        assert resume(tmp_path, idle).code == 2
        assert "set early_stopping.patience above 2" in capsys.readouterr().err

    # As a kill after the last checkpoint leaves it.
    (tmp_path / "summary.json").write_text(json.dumps({**run.summary, "status": "running"}))
    (tmp_path / "model.safetensors").unlink()
    assert resume(tmp_path).code == 0 and ending() == ended
    assert (tmp_path / "model.safetensors").read_bytes() == weights

    assert resume(tmp_path, "early_stopping.patience=3").code == 0
    assert (run.summary["steps"], run.summary["stopped_early"]) == (12, True)


def test_train_loss_is_monitored_since_the_last_evaluation(tmp_path):
    run = Run(tmp_path, *SMALL, "monitor=train_loss", "evaluation.every_steps=2", "checkpoint.keep=9")
    losses, folders = run.column("train_loss"), sorted((tmp_path / "checkpoints").iterdir())
    means = [np.mean(losses[start:end]) for start, end in [(0, 2), (2, 3), (3, 4), (4, 6)]]
    assert [json.loads((each / "checkpoint.json").read_text())["monitored"]["value"] for each in folders] == means
    assert run.summary["best_checkpoint"] == folders[np.argmin(means)].name


def own_task(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        *(([f"trainer={each}", "monitor=val_acc"], "has val_loss, val_accuracy, val_f1") for each in TRAINERS),
        *(([f"monitor={each}"], "Did you mean val_accuracy?") for each in ("accuracy", "val_acc")),
        (["monitor=val_f1", "task._target_=test_controls.own_task"], "gave ['loss']"),
        (["early_stopping.min_delta=0.1"], "needs early_stopping.patience"),
        (["ema.decay=1"], "above 0 and below 1"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, cause, tmp_path, capsys):
    assert Run(tmp_path / "run", *SMALL, *overrides).code == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "run" / "config.yaml").exists()


@pytest.mark.parametrize(
    "trainer", ["poptorch", *(pytest.param(each, marks=pytest.mark.long) for each in TRAINERS[1:])]
)
def test_a_run_killed_at_random_moments_stops_at_the_same_step_with_the_same_bits(trainer, tmp_path):
    overrides = [*EVERY_RANDOM_THING, f"trainer={trainer}", "epochs=100", "checkpoint.every_steps=10", EMA]
    overrides += ["monitor=val_loss", "early_stopping.min_delta=0.5"]
    within = ["evaluation.every_steps=12", "early_stopping.patience=20"]
    overrides += ["early_stopping.patience=10"] if trainer == "lightning" else within
    unbroken = Run(tmp_path / "unbroken", *overrides)
    assert unbroken.summary["stopped_early"]

    folder, moments, command = tmp_path / "run", random.Random(trainer), [sys.executable, "-m", "ipu_core"]
    stop_a_process([*command, "train", *overrides, f"hydra.run.dir={folder}"], folder, signal.SIGKILL, moments)
    for number in (signal.SIGTERM, signal.SIGKILL):
        stop_a_process([*command, "resume", str(folder)], folder, number, moments)
    run = resume(folder)
    assert_same_run(run, unbroken)
    assert run.summary["stopped_early"] and len(run.summary["resumes"]) == 3
