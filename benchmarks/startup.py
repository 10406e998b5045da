"""How long the answers that need no training take, against `import torch`. The commands take turns.

python benchmarks/startup.py [--repeats 9]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = str(Path(__file__).resolve().parents[1] / "train.py")
PEER = "import torch"
# Each one's arguments for Python, and its exit code.
COMMANDS = {
    PEER: (["-c", PEER], 0),
    "import hydra": (["-c", "import hydra"], 0),
    "--help": ([TRAIN, "--help"], 0),
    "--cfg job": ([TRAIN, "--cfg", "job"], 0),
    "a mistyped option": ([TRAIN, "model=vitt"], 2),
    "a mistyped key": ([TRAIN, "ipu.replcas=2"], 2),
    "a mistyped +key": ([TRAIN, "+ipu.replcas=2"], 2),
    "a value out of range": ([TRAIN, "ipu.replicas=0"], 2),
}


def childrens_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(name, folder):
    """On the clock, and of the CPU, which a busy machine disturbs less."""
    arguments, code = COMMANDS[name]
    clock, cpu = time.perf_counter(), childrens_cpu_seconds()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    taken = time.perf_counter() - clock, childrens_cpu_seconds() - cpu
    if done.returncode != code:
        sys.exit(f"{name} exited with {done.returncode}, and not {code}.\n{done.stderr}")
    return taken


def cell(times, peer):
    median = statistics.median(times)
    return f"{median:.2f} s ({min(times):.2f} to {max(times):.2f}) {median / statistics.median(peer):6.2f}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args(argv).repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode, as torch does.
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{name: seconds(name, folder) for name in COMMANDS} for _ in range(1 + repeats)]
    timed = {name: list(zip(*(each[name] for each in rounds[1:]))) for name in COMMANDS}  # The first warms up.
    print(f"Medians of {repeats}, with the least and the most, and the ratio to `{PEER}`")
    print(f"{'':<22}{'Clock':<32}CPU")
    for name, kinds in timed.items():
        print(f"{name:<22}{'    '.join(cell(times, peer) for times, peer in zip(kinds, timed[PEER]))}")


if __name__ == "__main__":
    main()
