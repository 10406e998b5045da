"""A stopped run goes on to the unbroken run's bits."""

import contextlib
import importlib.util
import itertools
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, resume, signal_at
from omegaconf import OmegaConf

from ipu_core.assembly import components
from ipu_core.config.groups import CONF
from ipu_core.data import ImageData
from ipu_core.training import loop
from ipu_core.training import resume as resuming

EVERY_RANDOM_THING = [
    *TINY_DATA, *TINY_VIT, "model.layers=1", "model.dropout=0.1", "precision=fp16_sr", "precision.loss_scale=auto",
    "mixup_alpha=0.5", "data.flip=true", "data.random_crop=0.5", "data.workers=1", "ipu.micro_batch=8",
    "ipu.gradient_accumulation=2", "ipu.device_iterations=2", "optimizer=sgd", "optimizer.lr=0.003",
]  # fmt: skip
SHORT = [*TINY_DATA, "model=cnn", "ipu=replicas4", "precision=fp16_sr", "epochs=2", "checkpoint.every_steps=4"]
TIMINGS = ("samples_per_second", "step_seconds", "data_wait_share")


def untimed(run):
    return [{name: value for name, value in line.items() if name not in TIMINGS} for line in run.metrics]


def assert_same_run(run, unbroken):
    assert run.code == 0
    assert untimed(run) == untimed(unbroken)
    assert (run.folder / "model.safetensors").read_bytes() == (unbroken.folder / "model.safetensors").read_bytes()
    for name in ("status", "steps", "train_loss", "val_loss", "saturated_steps", "loss_scale", "best_checkpoint"):
        assert run.summary.get(name) == unbroken.summary.get(name)


def lines_in(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


def stop_a_process(command, folder, number, moments):
    """Signal its whole group, as a terminal or a scheduler does, some steps and some moments after it is under way."""
    wanted = lines_in(folder) + moments.randint(5, 30)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, cwd=folder.parent, start_new_session=True, **pipes) as process:
        try:
            while lines_in(folder) < wanted and process.poll() is None:
                time.sleep(0.01)
            time.sleep(moments.uniform(0, 0.2))
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            output = process.communicate(timeout=300)[0]  # It ends only when no worker holds the pipe.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), output
    assert "Traceback" not in output
    return output


@pytest.mark.parametrize("trainer", ["poptorch", "lightning", "tensorflow"])
def test_a_process_stopped_at_random_moments_ends_as_if_unbroken(trainer, tmp_path):
    if trainer == "tensorflow" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    overrides = [*EVERY_RANDOM_THING, f"trainer={trainer}", "epochs=100000", "checkpoint.every_steps=6"]
    folder, moments = tmp_path / "a run", random.Random(trainer)
    start = [sys.executable, "-m", "ipu_core", "train", *overrides, f"hydra.run.dir='{folder}'"]
    output = stop_a_process(start, folder, signal.SIGTERM, moments)
    stopped = Run.at(folder).summary
    assert stopped["status"] == "interrupted"
    assert stopped["steps"] == lines_in(folder) == int(stopped["last_checkpoint"].split("_")[1])

    printed = shlex.split(output.split("To go on from")[1].splitlines()[0].partition(": ")[2])
    stop_a_process(printed, folder, signal.SIGKILL, moments)
    reached = lines_in(folder)
    run = resume(folder.rename(tmp_path / "moved"), f"max_steps={reached + 8}")
    assert reached - 6 <= run.summary["resumes"][-1]["step"] <= reached
    assert_same_run(run, Run(tmp_path / "unbroken", *overrides, f"max_steps={reached + 8}"))


def test_a_stop_of_the_whole_group_spares_the_asynchronous_loader(tmp_path):
    overrides = [*TINY_DATA, "epochs=100000", "ipu.async_loading=true", "hydra.run.dir=run"]
    command = [sys.executable, "-m", "ipu_core", "train", *overrides]
    stop_a_process(command, tmp_path / "run", signal.SIGTERM, random.Random(0))
    summary = Run.at(tmp_path / "run").summary
    assert summary["steps"] == int(summary["last_checkpoint"].split("_")[1])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken"), *SHORT)


@pytest.mark.parametrize(
    ("trainer", "owner", "function", "call", "saved"),
    [
        ("poptorch", components, "seed_generators", 1, None),
        ("lightning", loop.Loop, "compiling", 1, None),
        ("poptorch", loop.Loop, "data_arrived", 3, "step_00000003"),
        ("lightning", loop.Loop, "data_arrived", 9, "step_00000009_unscored"),
        ("lightning", loop.Loop, "end_evaluation", 1, "step_00000009"),
        ("poptorch", loop.Loop, "data_arrived", 18, "step_00000018_unscored"),
    ],
    ids=["loading", "compiling", "training", "before scoring", "after scoring", "before the last scoring"],
)
def test_a_stop_in_each_phase(trainer, owner, function, call, saved, unbroken, tmp_path, capsys):
    with signal_at(owner, function, call, signal.SIGINT):
        run = Run(tmp_path, *SHORT, f"trainer={trainer}")
    assert (run.code, run.summary["status"], run.summary.get("last_checkpoint")) == (130, "interrupted", saved)
    assert f"resume {tmp_path}" in capsys.readouterr().out
    assert_same_run(resume(tmp_path), unbroken)


def test_a_finished_run_can_be_made_longer(unbroken, tmp_path, capsys):
    Run(tmp_path, *SHORT, "max_steps=5")
    before = (tmp_path / "summary.json").read_bytes()
    assert resume(tmp_path).code == 0
    assert resume(tmp_path, "require.min_val_accuracy=1").code == 3
    assert "already finished" in capsys.readouterr().out
    for idle in ("optimizer.lr=0.5", "epochs=3"):
        assert resume(tmp_path, idle).code == 2
        assert "would have no effect: the run is at step 5, where its max_steps" in capsys.readouterr().err
    assert (tmp_path / "summary.json").read_bytes() == before
    run = resume(tmp_path, "max_steps=null")
    assert run.column("train_loss") == unbroken.column("train_loss")
    assert (tmp_path / "model.safetensors").read_bytes() == (unbroken.folder / "model.safetensors").read_bytes()


def test_an_override_is_applied_and_logged_or_refused(tmp_path, capsys):
    with signal_at(loop.Loop, "data_arrived", 4):
        Run(tmp_path, *SHORT, "schedule=constant")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for override, message in [
        ("ipu.micro_batch=4", "ipu.micro_batch cannot change on resume, from 8 to 4"),
        ("precision=fp32", "precision.compute cannot change"),
        ("optimizer.rl=1", "Did you mean optimizer.lr"),
        ("max_steps=2", "would end at step 2, but it is at 4"),
    ]:
        assert resume(tmp_path, override).code == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

    assert [line["step"] for line in resume(tmp_path, "max_steps=4").metrics if "val_loss" in line] == [4]
    run = resume(tmp_path, "optimizer.lr=0.5", "max_steps=6")
    assert run.column("lr") == [0.003] * 4 + [0.5] * 2
    assert run.summary["resumes"][1]["changes"] == {"optimizer.lr": [0.003, 0.5], "max_steps": [4, 6]}
    assert "optimizer.lr=0.5, where it was 0.003" in (tmp_path / "train.log").read_text()
    assert "lr: 0.5" in (tmp_path / "config.yaml").read_text()


class Restless(torch.nn.Module):
    """It is random in evaluation too, and has a changing buffer that its `state_dict` lacks."""

    def __init__(self, channels, image_size, classes):
        super().__init__()
        self.linear = torch.nn.Linear(channels * image_size**2, classes)
        self.register_buffer("centre", torch.zeros(classes), persistent=False)

    def forward(self, images):
        logits = self.linear(images.flatten(1))
        if self.training:
            self.centre.add_(0.1 * (logits.detach().mean(0) - self.centre))
        return logits - self.centre + torch.randn_like(logits)


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_the_scores_of_a_model_with_state_outside_its_weights(trainer, tmp_path):
    overrides = [*TINY_DATA, "model=cnn", f"model._target_={__name__}.Restless", f"trainer={trainer}"]
    overrides += ["ipu.micro_batch=150", "epochs=3"]
    with signal_at(loop.Loop, "data_arrived", 4):
        assert Run(tmp_path / "stopped", *overrides).summary["last_checkpoint"] == "step_00000004_unscored"
    assert_same_run(resume(tmp_path / "stopped", "--trust-code"), Run(tmp_path / "unbroken", *overrides))


def test_a_kill_as_a_run_is_made_longer_does_not_leave_it_finished(unbroken, tmp_path, monkeypatch):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(resuming, "train", lambda *_: sys.exit(137))
        resume(folder, "epochs=3", "max_steps=19")
    summary = resume(folder).summary
    assert (summary["steps"], summary["resumes"][0]["changes"]["epochs"]) == (19, [2, 3])


def test_a_summary_without_its_results_is_written_anew(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    (folder / "summary.json").write_text('{"format": 1, "status": "finished"}')
    assert_same_run(resume(folder), unbroken)


def test_a_relative_root_is_explained(tmp_path, capsys):
    Run(tmp_path, *SHORT, "max_steps=1")
    values = OmegaConf.load(tmp_path / "config.yaml")
    values.data = {**OmegaConf.load(CONF / "data" / "folder.yaml"), "root": "no_such_photos"}
    OmegaConf.save(values, tmp_path / "config.yaml")
    assert resume(tmp_path, "max_steps=2").code == 2
    assert "data.root=no_such_photos is relative" in capsys.readouterr().err


def test_other_data_is_refused(tmp_path, capsys):
    Run(tmp_path, *SHORT, "max_steps=1")
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("val_samples: 37", "val_samples: 38"))
    assert resume(tmp_path, "max_steps=2").code == 2
    assert "The data has changed" in capsys.readouterr().err


def test_a_new_run_from_anothers_weights(unbroken, tmp_path, capsys):
    still = [*SHORT, "max_steps=1", "optimizer.lr=0"]
    first = Run(tmp_path / "new", *still, f"weights_from={unbroken.folder}", "seed=3")
    assert first.column("step") == [1]
    assert first.weights["layers.3.weight"].equal(unbroken.weights["layers.3.weight"])
    assert Run(tmp_path / "other", *still, f"weights_from={unbroken.folder}", "model=resnet").code == 2
    assert "do not fit this model" in capsys.readouterr().err
    assert Run(tmp_path / "other", *still, f"weights_from={unbroken.folder}/config.yaml").code == 2
    assert "not a whole safetensors file" in capsys.readouterr().err


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_an_error_in_loading_loses_no_step(trainer, unbroken, tmp_path, monkeypatch):
    def load(*args, calls=itertools.count(1), real=ImageData.batches):  # noqa: B008
        for batch in real(*args):
            if next(calls) == 4:
                raise OSError("The network drive is gone.")
            yield batch

    monkeypatch.setattr(ImageData, "batches", load)
    run = Run(tmp_path, *SHORT, f"trainer={trainer}")
    assert (run.code, run.summary["last_checkpoint"]) == (1, "step_00000003")
    assert_same_run(resume(tmp_path), unbroken)
