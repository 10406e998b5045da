"""Times the start of a run on a folder of images, and its waiting for data, through the real command.

Run it from the repository's root: `python -m benchmarks.loading FOLDER`. Each round has an empty cache of ours, but
the operating system's file cache stays warm. The start ends when the first step is reported, so it includes
compilation. CPU time and memory are of the whole one-step command; CPU time includes the workers'.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

COMMON = ["model=resnet", "device=cpu", "logger.progress=lines", "data.val_samples=32"]
AUGMENTED = ["data.random_crop=0.05", "data.flip=true", "data.auto_augment=true"]


class Timing(NamedTuple):
    start_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    summary: dict


def train(overrides: list[str], scratch: str) -> Timing:
    folder = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    command = [sys.executable, "-u", "train.py", *COMMON, *overrides, f'hydra.run.dir="{folder}"']
    environment = {**os.environ, "IPU_CORE_CACHE": f"{scratch}/cache"}
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        lines = [(time.perf_counter() - began, line) for line in run.stdout]
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    start = next(seconds for seconds, line in lines if line.startswith("step 1/"))
    summary = json.loads((folder / "summary.json").read_text())
    return Timing(start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of images, such as the 60,000 of CIFAR-10")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300, help="of the runs that measure waiting")
    arguments = parser.parse_args()
    folder = ["data=folder", f'data.root="{arguments.folder}"']
    starts = {"fashion_mini": ["data=fashion_mini"], "folder, first time": folder, "folder, second time": folder}
    waits = {"folder": [], "folder, augmented": AUGMENTED, "folder, no workers": ["data.workers=0"]}

    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            train(["debug=smoke"], scratch)  # Builds the C++ into this round's empty cache.
            rounds.append([train([*overrides, "max_steps=1"], scratch)[:3] for overrides in starts.values()])
    print(f"{'Medians':22}{'start s':>9}{'CPU s':>9}{'peak MB':>9}")
    for name, timings in zip(starts, zip(*rounds)):
        print(f"{name:22}" + "".join(f"{statistics.median(values):9.1f}" for values in zip(*timings)), flush=True)

    print(f"\n{f'{arguments.steps} steps':22}{'waiting':>9}{'samples/s':>11}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, overrides in waits.items():
            summary = train([*folder, *overrides, f"max_steps={arguments.steps}"], scratch).summary
            print(f"{name:22}{summary['data_wait_share']:9.1%}{summary['samples_per_second']:11,.0f}", flush=True)


if __name__ == "__main__":
    main()
