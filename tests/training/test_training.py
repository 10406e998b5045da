"""Whole runs, through the command."""

import math

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, python
from torch.nn import functional as F

from ipu_core.config import InputError
from ipu_core.data import synthetic
from ipu_core.models import ViT
from ipu_core.portable import poptorch
from ipu_core.runs.folder import RunFolder

TRAINERS = ["poptorch", "lightning"]


def tiny(folder, *overrides):
    return Run(folder, *TINY_DATA, "epochs=2", *overrides)


def test_a_run_equals_a_plain_pytorch_script(tmp_path):
    layout = "ipu=pipeline4 ipu.micro_batch=2 ipu.gradient_accumulation=7 ipu.replicas=2 ipu.device_iterations=3"
    run = tiny(tmp_path, *TINY_VIT, *layout.split(), "optimizer=sgd", "seed=5")

    data = synthetic(300, 37, 3, 20, 10, 0.5, 0.25)
    (x, y), (val_x, val_y) = (
        ((torch.tensor(split.images) / 255 - 0.5) / 0.25, torch.tensor(split.labels))
        for split in (data.train, data.val)
    )
    torch.manual_seed(5)
    model = ViT(3, 20, 10, layers=2, width=16, mlp_width=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    losses, accuracies = [], []
    for epoch in range(2):
        for rows in np.random.RandomState([5, epoch]).permutation(300)[: 9 * 28].reshape(9, 28):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 + math.cos(math.pi * (len(losses) // 3 * 3) / 18)) / 2
            optimizer.zero_grad()
            logits = model(x[rows])
            loss = F.cross_entropy(logits, y[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            accuracies.append((logits.argmax(1) == y[rows]).float().mean().item())

    assert run.column("train_loss") == pytest.approx(losses, abs=1e-5)
    assert run.column("train_accuracy") == pytest.approx(accuracies)
    assert_close(run.weights, dict(model.state_dict()))
    assert run.summary["val_samples"] == 37
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(model(val_x), val_y).item(), abs=1e-5)
    assert run.summary["val_accuracy"] == (model(val_x).argmax(1) == val_y).sum().item() / 37


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=cnn", "ipu=replicas4", "optimizer=lamb", "max_steps=11"],
        ["model=resnet", "ipu=pod16", "optimizer=adam", "schedule=linear", "schedule.warmup_steps=1"],
        [*TINY_VIT, "model.dropout=0.1", "ipu=pipeline2", "ipu.device_iterations=2", "ipu.async_loading=true"],
    ],
)
def test_the_two_trainers_give_the_same_bits(overrides, tmp_path):
    loop, lightning = (tiny(tmp_path / trainer, *overrides, f"trainer={trainer}") for trainer in TRAINERS)
    assert loop.code == lightning.code == 0
    for name in ("step", "epoch", "lr", "train_loss", "train_accuracy", "val_loss", "val_accuracy"):
        assert loop.column(name) == lightning.column(name) != []
    assert_close(loop.weights, lightning.weights, 0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model=cnn", "ipu=pipeline4", "ipu.layers_per_ipu=[1,2,1,3]"], ["1", "3", "4"]),
        (["model=cnn", "ipu=pipeline2", "ipu.layers_per_ipu=[7,0]"], ["loss"]),
        ([*TINY_VIT, "ipu=pipeline4"], ["0", "1", "ClassTokenHead"]),
    ],
)
def test_stages_begin_where_the_split_says(overrides, expected, tmp_path, monkeypatch):
    marked, wrapped = [], []
    begin_block, training_model = poptorch.BeginBlock, poptorch.trainingModel
    monkeypatch.setattr(poptorch, "BeginBlock", lambda m, ipu_id: marked.append((ipu_id, begin_block(m, None, ipu_id))))
    monkeypatch.setattr(poptorch, "trainingModel", lambda m, *rest: wrapped.append(m) or training_model(m, *rest))
    assert tiny(tmp_path, *overrides, "max_steps=1").code == 0
    names = {module: name for name, module in wrapped[0].model.layers.named_children()}
    names[wrapped[0].loss] = "loss"
    assert [(ipu, names.get(module, type(module).__name__)) for ipu, module in marked] == list(enumerate(expected, 1))


def test_what_the_user_sees_and_keeps(tmp_path, capsys):
    run = tiny(tmp_path, "ipu=pipeline2", "ipu.replicas=3", "ipu.micro_batch=4")
    shown = capsys.readouterr().out
    for text in (
        "IPU emulation",
        str(run.summary["layers_per_ipu"]),
        "8 are reserved",
        "48 = micro batch 4",
        "12 of 300",
        str(tmp_path),
    ):
        assert text in shown
        assert text in (tmp_path / "train.log").read_text()
    assert "\r" not in shown
    names = ["config.yaml", "curves.png", "metrics.jsonl", "model.safetensors", "summary.json", "train.log"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "checkpoints", *names]
    assert run.column("step") == list(range(1, 13))
    assert [line["step"] for line in run.metrics if "val_loss" in line] == [6, 12]
    expected = {"format": 1, "status": "finished", "steps": 12, "device": "cpu", "emulated": True, "threads": 1}
    assert {name: run.summary[name] for name in expected} == expected
    assert run.summary["versions"]["torch"] == torch.__version__


def test_compiling_is_not_counted_as_training(tmp_path, monkeypatch):
    from ipu_core.portable.poptorch import _executor
    from ipu_core.training import loop

    class Clock:
        now = 0

        def perf_counter(self):
            self.now += 1
            return self.now

    def slow_trace(*args, trace=_executor.trace):
        loop.time.now += 1000
        return trace(*args)

    monkeypatch.setattr(loop, "time", Clock())
    monkeypatch.setattr(_executor, "trace", slow_trace)
    summary = tiny(tmp_path, "max_steps=2").summary
    assert summary["compile_seconds"] > 2000
    assert summary["train_seconds"] < 10
    assert summary["samples_per_second"] == 64 / summary["train_seconds"]


def test_a_bar_can_be_asked_for(tmp_path, capsys):
    tiny(tmp_path, "max_steps=2", "logger.progress=bar")
    assert "step/s" in capsys.readouterr().out


def test_the_saved_config_repeats_the_run_in_another_process(tmp_path):
    first = tiny(tmp_path / "first", *TINY_VIT, "model.dropout=0.2", "max_steps=3")
    python("-m", "ipu_core", "train", f"--config-path={first.folder}", "hydra.run.dir=again", cwd=tmp_path, check=True)
    assert (tmp_path / "again/model.safetensors").read_bytes() == (first.folder / "model.safetensors").read_bytes()
    other = tiny(tmp_path / "other", *TINY_VIT, "model.dropout=0.2", "max_steps=3", "seed=1")
    assert other.column("train_loss") != first.column("train_loss")


def test_max_steps_does_not_change_the_schedule(tmp_path):
    whole, cut = tiny(tmp_path / "whole", "epochs=1"), tiny(tmp_path / "cut", "epochs=1", "max_steps=4")
    assert cut.column("train_loss") == whole.column("train_loss")[:4]
    assert cut.column("lr") == whole.column("lr")[:4]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_divergence_names_its_step(trainer, tmp_path, capsys):
    run = tiny(tmp_path, f"trainer={trainer}", "optimizer=sgd", "optimizer.lr=1e30", "ipu.device_iterations=4")
    *finite, last = run.column("train_loss")
    assert (run.code, run.summary["status"], last, None in finite) == (1, "diverged", None, False)
    assert f"at step {len(finite) + 1}." in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


class Broken(torch.nn.Linear):
    def __init__(self, channels, image_size, classes):
        super().__init__(1, 1)


def test_a_models_own_error_fails_the_run(tmp_path):
    run = tiny(tmp_path, f"model._target_={__name__}.Broken")
    assert (run.code, run.summary["status"]) == (1, "failed")
    assert "Traceback" in (tmp_path / "train.log").read_text()


class Own(torch.nn.Module):
    def __init__(self, channels, image_size, classes, outputs=10):
        super().__init__()
        shared = torch.nn.ReLU()
        linear = torch.nn.Linear(channels * image_size**2, outputs)
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), shared, linear, shared)

    def forward(self, images):
        return self.layers(images)


@pytest.mark.parametrize(
    ("override", "code", "message"),
    [
        ("optimizer.betas=[0,0.99]", 0, "Finished 1 steps"),
        ("+model.outputs=30", 2, "logits of shape (16, 10), but gave a tensor of shape (16, 30)"),
        ("ipu.layers_per_ipu=[3,1]", 2, "uses more than once"),
    ],
)
def test_a_model_of_the_users_own(override, code, message, tmp_path, capsys):
    assert tiny(tmp_path, f"model._target_={__name__}.Own", "ipu=pipeline2", "max_steps=1", override).code == code
    assert message in capsys.readouterr()[code != 0]  # An error goes to standard error.


@pytest.mark.parametrize(
    ("bound", "code"),
    [("require.min_val_accuracy=1", 3), ("require.max_val_loss=0.01", 3), ("require.max_val_loss=9", 0)],
)
def test_requirements(bound, code, tmp_path, capsys):
    assert tiny(tmp_path, "max_steps=1", bound).code == code
    assert (bound in capsys.readouterr().err) == (code == 3)


def test_a_run_is_never_overwritten(tmp_path, capsys):
    tiny(tmp_path, "max_steps=1")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert tiny(tmp_path, "max_steps=2").code == 2
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    assert tiny(tmp_path / "train.log/below").code == 2


def test_of_two_runs_that_both_find_a_folder_free_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ipu_core.runs.folder.check_unused", lambda path: None)
    RunFolder(tmp_path, {}).close()
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder(tmp_path, {})
