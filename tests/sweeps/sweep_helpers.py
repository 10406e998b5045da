"""Sweeps of a tiny model of a user's own, whose `fault` says what goes wrong with it."""

import csv
import subprocess
import sys
import time

from helpers import Run

from ipu_core.cli import main

MODEL = """
import os, signal, time
from pathlib import Path

from torch import nn

from ipu_core.processes.signals import signals
from ipu_core.training.loop import Loop


def tiny(channels, image_size, classes, fault="none"):
    if fault == "raises":
        raise RuntimeError("the model is broken")
    data_arrived = Loop.data_arrived

    def arrived(loop, *args, **kwargs):
        if loop.step == 3 and fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if loop.step == 3 and fault == "waits" and Path("hold").exists():
            Path("waiting.part").write_text(str(os.getpid()))
            os.rename("waiting.part", "waiting")
            while Path("hold").exists() and not signals.received:
                time.sleep(0.02)
        return data_arrived(loop, *args, **kwargs)

    Loop.data_arrived = arrived
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(channels * image_size**2, classes))
"""
DATA = ["data=synthetic", "data.train_samples=256", "data.val_samples=32", "data.image_size=4", "device=cpu"]
OWN = [*DATA, "model._target_=faulty.tiny", "epochs=1", "checkpoint.every_steps=2"]


def own_project(folder):
    (folder / "faulty.py").write_text(MODEL)
    return folder


def sweep(folder, *overrides):
    try:
        return main(["train", "-m", *overrides, f'hydra.sweep.dir="{folder}"'])
    except SystemExit as stop:
        return stop.code


def start(project, *arguments):
    """The real command, in a process group of its own."""
    with (project / "said").open("w") as said:
        command = [sys.executable, "-m", "ipu_core", *arguments]
        return subprocess.Popen(command, cwd=project, stdout=said, stderr=said, start_new_session=True)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def job(folder, number):
    return Run.at(folder / str(number))


def statuses(folder, count):
    return [job(folder, n).summary["status"] if (folder / f"{n}/summary.json").exists() else None for n in range(count)]


def report_rows(folder):
    with (folder / "report.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def same_run(one, other):
    weights = [(each.folder / "model.safetensors").read_bytes() for each in (one, other)]
    return weights[0] == weights[1] and all(
        one.column(name) == other.column(name) for name in ("train_loss", "val_loss")
    )
