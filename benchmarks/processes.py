"""Two single-threaded processes against one, training `resnet` with two replicas. It needs two idle cores.

python benchmarks/processes.py [--steps 100] [--repeats 7] [KEY=VALUE ...]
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
SETTINGS = ["model=resnet", "data=synthetic", "data.image_size=32", "ipu.replicas=2", "epochs=1", "device=cpu"]
GLOBAL_BATCH = 64


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    return ["-m", "torch.distributed.run", "--nproc_per_node=2", *place]


def speed(launcher, overrides):
    """The run's own samples per second, which include loading and every collective of a step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, TRAIN, *SETTINGS, *overrides, f"hydra.run.dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "OMP_NUM_THREADS": "1"})
        return json.loads(Path(folder, "summary.json").read_text())["samples_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    overrides = [f"data.train_samples={given.steps * GLOBAL_BATCH}", "data.val_samples=64", *given.overrides]
    ratios = []
    for _ in range(given.repeats):
        one, two = speed([], overrides), speed(torchrun(), overrides)
        ratios.append(two / one)
        print(f"One process: {one:,.0f} samples/s. Two: {two:,.0f}. Ratio {ratios[-1]:.2f}", flush=True)
    print(f"Median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
