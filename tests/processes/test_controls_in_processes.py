"""Two processes average, evaluate and stop as one does."""

from importlib.util import find_spec

import pytest
from helpers import Run, assert_close
from launching import CNN, as_open_mpi_would, assert_same_run, command, commands, raising

CONTROLS = [*CNN, "ipu.micro_batch=8", "data.train_samples=64", "epochs=9", "ema.decay=0.75", "data.test_samples=9"]
CONTROLS += ["monitor=val_loss", "early_stopping.patience=2", "early_stopping.min_delta=9"]
OTHERS = ["lightning", *(["tensorflow"] if find_spec("tensorflow") else [])]


@pytest.mark.parametrize("trainer", ["poptorch", *(pytest.param(each, marks=pytest.mark.long) for each in OTHERS)])
def test_two_processes_that_are_stopped_and_resumed_end_as_one(trainer, tmp_path):
    settings = [*CONTROLS, f"trainer={trainer}", *(["evaluation.every_steps=3"] * (trainer != "lightning"))]
    stopped = command("train", *settings, "hydra.run.dir=two", code=143, fault=(1, 5, raising("SIGTERM")))
    with as_open_mpi_would(2, *commands(stopped, command("resume", "two")), cwd=tmp_path) as processes:
        processes.expect(0, 0)
    two, one = Run.at(tmp_path / "two"), Run(tmp_path / "one", *settings)
    assert two.summary["stopped_early"] and len(two.summary["resumes"]) == 1
    assert_same_run(two, one)
    assert_close(two.summary["test_loss"], one.summary["test_loss"])
