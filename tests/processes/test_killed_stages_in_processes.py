"""A pipeline whose processes are killed at random moments ends with the bits of one that never was."""

import os
import random
import signal
import time

import pytest
from helpers import Run
from launching import SECONDS, as_open_mpi_would, assert_same_run
from stage_settings import DROPOUT, HALF, NEEDS_PIPELINING, VIT

pytestmark = [*NEEDS_PIPELINING, pytest.mark.long]

SETTINGS = [*VIT, *DROPOUT["vit"], *HALF, "model.layers=2", "ipu.stages=2", "ipu.gradient_accumulation=4"]
SETTINGS += ["ipu.stage_processes=2", "optimizer=adam", "ema.decay=0.9", "data.train_samples=48", "max_steps=240"]
SETTINGS += ["epochs=40", "checkpoint.every_steps=2"]


def ipu_core(*arguments):
    """No launcher is there to end the survivor."""
    return as_open_mpi_would(2, "-m", "ipu_core", *arguments)


def wait_until(condition, processes):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline and all(each.poll() is None for each in processes.each), processes.outputs
        time.sleep(0.01)


def kill_one(arguments, folder, moments):
    def last_checkpoint():
        return max((each.name for each in folder.glob("checkpoints/step_*")), default="")

    before, victim = last_checkpoint(), moments.randrange(2)
    with ipu_core(*arguments) as processes:
        wait_until(lambda: "Checkpoints" in processes.outputs[0] and (folder / "summary.json").exists(), processes)
        if moments.random() < 0.8:  # Or else while it compiles.
            wait_until(lambda: last_checkpoint() > before, processes)
        time.sleep(moments.uniform(0, 0.15))
        processes.each[victim].kill()
        outputs = processes.expect(*(-signal.SIGKILL if rank == victim else 1 for rank in range(2)))
        assert f"Process {victim} of 2 has died" in outputs[1 - victim]
        for each in processes.each:
            with pytest.raises(ProcessLookupError):
                os.killpg(each.pid, 0)


def test_twenty_kills_resume_to_the_same_bits(tmp_path):
    folder, moments = tmp_path / "killed", random.Random(0)
    kill_one(["train", *SETTINGS, f"hydra.run.dir={folder}"], folder, moments)
    for _ in range(19):
        kill_one(["resume", folder], folder, moments)
    for arguments in (["resume", folder], ["train", *SETTINGS, f"hydra.run.dir={tmp_path / 'unbroken'}"]):
        with ipu_core(*arguments) as processes:
            processes.expect(0, 0)
    run, reference = Run.at(folder), Run.at(tmp_path / "unbroken")
    assert len(run.summary["resumes"]) == 20 and len({each["step"] for each in run.summary["resumes"]}) > 10
    assert_same_run(run, reference, tolerance=0)
    states = [each.folder / "checkpoints/step_00000240/state.safetensors" for each in (run, reference)]
    assert states[0].read_bytes() == states[1].read_bytes()
