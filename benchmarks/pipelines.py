"""A pipeline on two single-threaded processes against one: its speed, which needs two idle cores, and its memory.

python benchmarks/pipelines.py [--only speed|memory] [--steps 5] [--repeats 3] [KEY=VALUE ...]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = str(Path(__file__).resolve().parents[1] / "train.py")
COMMON = ["model=vit", "data=synthetic", "data.val_samples=4", "ipu.stages=2", "epochs=1", "device=cpu"]
# Eight layers of width 256 on 65 tokens, in 16 micro batches.
BALANCED = ["model.layers=8", "model.width=256", "model.mlp_width=1024", "model.patch_size=4"]
BALANCED += ["ipu.layers_per_ipu=[4,4]", "ipu.micro_batch=4", "ipu.gradient_accumulation=16"]
# 99 million parameters, with Adam. The run also evaluates, and writes a checkpoint. One process would fuse an even
# number of micro batches in pairs, and need more memory than it must.
LARGE = ["model.layers=14", "model.width=768", "model.heads=12", "model.mlp_width=3072", "optimizer=adam"]
LARGE += ["ipu.layers_per_ipu=[7,7]", "ipu.micro_batch=2", "ipu.gradient_accumulation=5", "max_steps=2"]


def train(count, overrides):
    """Returns each step's seconds, and each process's peak resident memory in MiB."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launch = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    with tempfile.TemporaryDirectory() as folder:
        settings = [*COMMON, *overrides, f"ipu.stage_processes={count}", f"hydra.run.dir={folder}"]
        # Started here and not by a launcher, so that each one's own peak can be read as it ends.
        started = [
            subprocess.Popen(
                [sys.executable, TRAIN, *settings],
                stdout=subprocess.DEVNULL,
                env={**os.environ, "OMP_NUM_THREADS": "1", **({**launch, "RANK": str(rank)} if count > 1 else {})},
            )
            for rank in range(count)
        ]
        endings = [os.wait4(each.pid, 0) for each in started]
        if any(status for _, status, _ in endings):
            sys.exit("A run failed.")
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [line["step_seconds"] for line in lines], [usage.ru_maxrss / 1024 for _, _, usage in endings]


def speed(given):
    """A step includes loading, the update and every collective. The first is left out."""
    overrides, ratios = [*BALANCED, f"max_steps={given.steps + 1}", *given.overrides], []
    for _ in range(given.repeats):
        one, two = (statistics.median(train(count, overrides)[0][1:]) for count in (1, 2))
        ratios.append(one / two)
        print(f"One process: {one:.3f} s a step. Two: {two:.3f} s. Speed-up {ratios[-1]:.2f}", flush=True)
    print(f"Median speed-up {statistics.median(ratios):.2f}, for a target of 1.6 or more")


def memory(given):
    (one,), two = (train(count, [*LARGE, *given.overrides])[1] for count in (1, 2))
    print(f"Peak memory of one process: {one:,.0f} MiB. Of two: {two[0]:,.0f} and {two[1]:,.0f} MiB")
    print(f"Largest share {max(two) / one:.2f}, for a target of 0.65 or less")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    for measure in (speed, memory):
        if given.only in (None, measure.__name__):
            measure(given)


if __name__ == "__main__":
    main()
