"""Times how long a large table takes to reach its first step, beside pyarrow's own reading of the file.

Run it from the repository's root: `python -m benchmarks.tables`. A tenth of the columns are categories, and the others
numbers of six decimals. The command is stopped at its first step, so its times include imports and compilation.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv


def write_table(path: Path, rows: int, columns: int) -> None:
    random, words = np.random.default_rng(0), pa.array([f"kind {number}" for number in range(20)])
    cells = {
        f"x{n}": words.take(random.integers(20, size=rows)) if n % 10 == 9 else random.normal(size=rows).round(6)
        for n in range(columns)
    }
    pyarrow.csv.write_csv(pa.table({**cells, "y": (cells["x0"] > 0).astype(int)}), path)


def first_step(path: Path) -> str:
    overrides = ["data=table", f"data.root={path}", "data.target=y", "model=mlp", "device=cpu", "logger.progress=lines"]
    command = [sys.executable, "-u", "train.py", *overrides, f'hydra.run.dir="{path.parent / "run"}"']
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        if not any(line.startswith("step 1/") for line in run.stdout):
            raise SystemExit(f"This failed: {' '.join(command)}")
        seconds = time.perf_counter() - began
        run.kill()
        usage = os.wait4(run.pid, 0)[2]
    return f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1e3:,.0f} MB at most"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--columns", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "table.csv"
        write_table(path, options.rows, options.columns)
        print(f"{path.stat().st_size / 1e6:,.0f} MB of CSV. To the first step: {first_step(path)}")
        began = time.process_time()
        pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
        print(f"pyarrow.csv.read_csv alone: {time.process_time() - began:.1f} s of CPU")


if __name__ == "__main__":
    main()
