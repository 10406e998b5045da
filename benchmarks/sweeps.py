"""A sweep against the same commands one after another, and a long sweep's memory. It needs Linux, and two idle cores.

python benchmarks/sweeps.py [--jobs 12] [--memory-jobs 100]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = [sys.executable, str(Path(__file__).resolve().parents[1] / "train.py"), "device=cpu"]
SHORT = ["max_steps=20"]
TINY = ["debug=smoke"]


def seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([*TRAIN, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def swept(jobs, folder):
    return [f"seed=range({jobs})", "sweep.jobs=2", f"hydra.sweep.dir={folder}", "-m"]


def compare_times(jobs, scratch):
    seconds(*TINY, f"hydra.run.dir={scratch}/warm_up")
    alone = sum(seconds(*SHORT, f"seed={seed}", f"hydra.run.dir={scratch}/alone/{seed}") for seed in range(jobs))
    together = seconds(*SHORT, *swept(jobs, scratch / "timed"))
    print(f"{jobs} commands: {alone:.1f} s. As a sweep, two at a time: {together:.1f} s. Ratio {together / alone:.2f}")


def megabytes(pid):
    """Of a process and its descendants, with shared pages counted once."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family, total = [pid], 0
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{member}/smaps").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total / 1024


def watch_memory(jobs, scratch):
    folder, samples = scratch / "long", []
    sweep = subprocess.Popen([*TRAIN, *TINY, *swept(jobs, folder)], stdout=subprocess.DEVNULL)
    while sweep.poll() is None:
        done = len(list(folder.glob("*/curves.png")))
        if (folder / "0/config.yaml").exists() and done < jobs - 1:
            samples.append(megabytes(sweep.pid))
        time.sleep(0.25)
    if sweep.returncode or not samples:
        sys.exit(f"The sweep exited with {sweep.returncode}, after {len(samples)} samples of its memory.")
    fifth = max(1, len(samples) // 5)
    first, last = statistics.median(samples[:fifth]), statistics.median(samples[-fifth:])
    print(
        f"Memory over {jobs} jobs: {first:.0f} MB in the first fifth, {last:.0f} MB in the last (medians), "
        f"{max(samples):.0f} MB at most. Ratio {last / first:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--memory-jobs", type=int, default=100)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.pop("OMP_NUM_THREADS", None)  # A command has both cores, and each job of the sweep one.
    with tempfile.TemporaryDirectory() as name:
        compare_times(options.jobs, Path(name))
        watch_memory(options.memory_jobs, Path(name))
