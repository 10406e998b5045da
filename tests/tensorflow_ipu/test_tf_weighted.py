"""Class weights, label smoothing, whole-set scores and the test split in `trainer=tensorflow`, against plain maths."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import Run, assert_close
from safetensors.torch import load_file
from torch.nn import functional as F

pytest.importorskip("sklearn")
sys.path += [str(Path(__file__).parents[1] / name) for name in ("tasks", "processes")]

import weighted_reference as reference
from launching import as_open_mpi_would, command, commands

WEIGHTED = [*reference.WEIGHTED, "trainer=tensorflow"]
FOUR_BY_FOUR = ["ipu.micro_batch=4", "ipu.gradient_accumulation=4", "ipu.replicas=2"]
WHOLE = ["ipu.micro_batch=32", "ipu.gradient_accumulation=1"]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(WHOLE, marks=pytest.mark.long),
        pytest.param(["ipu.micro_batch=1", "ipu.gradient_accumulation=32"], marks=pytest.mark.long),
        [*FOUR_BY_FOUR, "ipu.stages=2", "ipu.device_iterations=3"],
    ],
)
def test_class_weights_give_plain_pytorchs_run_however_the_batch_is_cut(layout, tmp_path):
    reference.assert_is_the_plain_run(Run(tmp_path, *WEIGHTED, *layout))


@pytest.mark.long
def test_and_on_two_processes(tmp_path):
    work = commands(command("train", *WEIGHTED, *FOUR_BY_FOUR, "hydra.run.dir=run"))
    with as_open_mpi_would(2, *work, cwd=tmp_path) as processes:
        processes.expect(0, 0)
    reference.assert_is_the_plain_run(Run.at(tmp_path / "run"))


@pytest.mark.long
def test_mixup_and_steps_without_weight_are_as_in_poptorch(tmp_path):
    overrides = [*reference.PLAIN, "model=resnet", "task.class_weights=[0,0,3,0.5]", "mixup_alpha=0.5", "max_steps=12"]
    overrides = [each for each in overrides if not each.startswith(("model.", "model=vit", "data.test"))]
    overrides += ["ipu.micro_batch=2", "ipu.gradient_accumulation=1", "ipu.device_iterations=2", "optimizer.lr=1e-4"]
    ours, theirs = (Run(tmp_path / name, *overrides, f"trainer={name}") for name in ("tensorflow", "poptorch"))
    assert 0 in ours.column("train_loss")
    assert_close(ours.column("train_loss"), theirs.column("train_loss"), 1e-3)


def test_the_test_split_is_scored_with_the_best_checkpoint(tmp_path):
    overrides = [*reference.PLAIN, *WHOLE, "trainer=tensorflow", "task.label_smoothing=0.2"]
    run, (x, y) = Run(tmp_path, *overrides, "epochs=4", "optimizer.lr=0.7"), reference.split_of("test")
    summary = run.summary
    best, last = (tmp_path / "checkpoints" / summary[f"{x}_checkpoint"] / "model.safetensors" for x in ("best", "last"))
    assert best != last
    with torch.no_grad():
        expected = F.cross_entropy(reference.new_model(weights=load_file(best))(x), y, label_smoothing=0.2)
    assert summary["test_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_close(run.weights, load_file(last), 0)
    losses = reference.plain_training(
        reference.new_model(), *reference.split_of("train"), lambda *pair: F.cross_entropy(*pair, label_smoothing=0.2)
    )
    assert run.column("train_loss")[0] == pytest.approx(losses[0], abs=1e-5)
