"""Measures the real command, with its loading, metrics and checkpoints: its speed, its memory and a whole run.

Run it from the repository's root: `python -m benchmarks.commands`. A speed ratio above 1 means faster.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from .turns import Runner, ratios, with_spread
from .workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
STEPS = {"cnn-16": 1000, "cnn-64x8": 40, "resnet8-32": 60}  # A few seconds of each.
PRECISIONS = ("fp32", "fp16_sr")
_EAGER_SECONDS = 2
_ACCURACY_TOLERANCE = 0.03  # They see the images in different orders.


class Finished(NamedTuple):
    seconds: float
    peak_megabytes: float
    result: Any
    cpu_seconds: float


def python(*arguments: str) -> Finished:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        output.seek(0)
        if status:
            sys.exit(f"{' '.join(arguments)} failed.\n{output.read()}")
        return Finished(seconds, usage.ru_maxrss / 1024, output.read(), usage.ru_utime + usage.ru_stime)


def train(*overrides: str) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        finished = python(str(ROOT / "train.py"), *overrides, f"hydra.run.dir={folder}/run")
        return finished._replace(result=json.loads(Path(folder, "run/summary.json").read_text()))


def against_the_eager_loop(rounds: int, threads: int) -> None:
    print(f"{'':22}{'samples_per_second / eager':28}{'Peak MB':>8}{'/ eager':>9}{'10 x the steps':>16}")
    medians: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}
    for name, steps in STEPS.items():
        workload = WORKLOADS[name]
        overrides = workload.overrides(samples=steps * workload.batch // 2)
        runs: dict[str, list[Finished]] = {precision: [] for precision in PRECISIONS}
        with contextlib.closing(Runner("eager", workload, threads, patience=240)) as eager:
            eager.warm_up(_EAGER_SECONDS)
            for _ in range(rounds):
                eager.take_turn(_EAGER_SECONDS)
                for precision in PRECISIONS:
                    runs[precision].append(train(*overrides, f"precision={precision}", "epochs=2"))
            eager_peak = eager.peak_megabytes
        for precision, finished in runs.items():
            seconds = [workload.batch / each.result["samples_per_second"] for each in finished]
            speeds, peak = ratios(eager.step_seconds, seconds), max(each.peak_megabytes for each in finished)
            longer = train(*overrides, f"precision={precision}", "epochs=20").peak_megabytes
            medians[precision].append(statistics.median(speeds))
            memory = f"{peak:8.0f}{peak / eager_peak:9.2f}{longer:16.0f}"
            print(f"{name:13}{precision:9}{with_spread(speeds):28}{memory}", flush=True)
    for precision, speeds in medians.items():
        print(f"Geometric mean, {precision}: {statistics.geometric_mean(speeds):.2f}")


def against_stock_lightning(folder: str, rounds: int) -> None:
    print("\nA whole experiment=lightning_minimal")
    print(f"{'Seconds':>8}{'Stock':>8}{'Speed ratio':>13}{'Accuracy':>10}{'Stock':>8}")
    for _ in range(rounds):
        ours = train("experiment=lightning_minimal", f"data.root='{folder}'", "device=cpu")
        stock = python(str(ROOT / "benchmarks/stock_lightning.py"), folder)
        accuracy, stock_accuracy = ours.result["val_accuracy"], float(stock.result.split()[-1])
        times = f"{ours.seconds:8.1f}{stock.seconds:8.1f}{stock.seconds / ours.seconds:13.2f}"
        print(f"{times}{accuracy:10.3f}{stock_accuracy:8.3f}", flush=True)
        if abs(accuracy - stock_accuracy) > _ACCURACY_TOLERANCE:
            sys.exit("The two runs did not reach the same accuracy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--whole-runs", type=int, default=1)
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist", help="its four .gz files")
    arguments = parser.parse_args()
    if arguments.whole_runs and not Path(arguments.fashion_mnist, "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"Fashion-MNIST is not in {arguments.fashion_mnist}. Debian has it as dataset-fashion-mnist.")
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    if arguments.rounds:
        against_the_eager_loop(arguments.rounds, arguments.threads)
    against_stock_lightning(arguments.fashion_mnist, arguments.whole_runs)


if __name__ == "__main__":
    main()
