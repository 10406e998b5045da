"""Times an epoch of MiniLM on BANKING77, in the real command and in `transformers.Trainer`, on one thread each.

Run it from the repository's root: `python -m benchmarks.banking77 FOLDER`. It downloads the model. An epoch is timed
from the end of its first step to the end of its last, which leaves out start-up, tracing and evaluation. It exits 1
if the two runs do not train alike, but not for a missed target.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from .commands import Finished, python, train
from .targets import Row
from .turns import ratios

MODEL, TARGET = "sentence-transformers/all-MiniLM-L6-v2", 2.0
_BATCH, _WARMUP_STEPS = 32, 60
# That of experiments/text, for one epoch.
_RECIPE = (
    f"model=hf model.pretrained={MODEL} data=text data.text=text data.target=category data.sequence_length=64 "
    f"ipu.micro_batch={_BATCH} epochs=1 optimizer.lr=4e-4 optimizer.decay_1d=false optimizer.max_grad_norm=1 "
    "schedule=linear device=cpu"
)
_FILES = ("train.csv", "test.csv")
_HEADING = "An epoch of BANKING77 / transformers.Trainer"
# They shuffle and drop out with different random numbers.
_ACCURACY_TOLERANCE, _LOSS_TOLERANCE = 0.05, 0.1


class Epoch(NamedTuple):
    steps: int
    seconds: float
    command_seconds: float
    peak_megabytes: float
    train_loss: float
    accuracy: float


def ours(folder: Path, scratch: Path, overrides: Sequence[str], cpu_time: bool) -> Epoch:
    times = scratch / "times.json"
    files = f"data.root='{folder}/train.csv'", f"data.val_file='{folder}/test.csv'"
    stopwatch = "+callbacks.stopwatch._target_=benchmarks.stopwatch.Stopwatch", f"+callbacks.stopwatch.file='{times}'"
    finished = train(*_RECIPE.split(), *files, *stopwatch, *overrides)
    return _epoch(finished, {**finished.result, "times": json.loads(times.read_text())}, cpu_time)


def theirs(folder: Path, scratch: Path, warmup: int, cpu_time: bool) -> Epoch:
    result = scratch / "result.json"
    # As a script, it would give `transformers` our kernels.py for the package of that name.
    finished = python("-m", "benchmarks.stock_trainer", MODEL, str(folder), str(warmup), str(result))
    return _epoch(finished, json.loads(result.read_text()), cpu_time)


def _epoch(finished: Finished, result: Mapping[str, Any], cpu_time: bool) -> Epoch:
    times = [cpu if cpu_time else wall for wall, cpu in result["times"]]
    whole, scores = finished.cpu_seconds if cpu_time else finished.seconds, ("train_loss", "val_accuracy")
    return Epoch(len(times), times[-1] - times[0], whole, finished.peak_megabytes, *(result[each] for each in scores))


def copy_first_rows(folder: Path, count: int, to: Path) -> None:
    """The files are sorted by class, so the test rows are the first of the classes that are left."""
    tables = []
    for name in _FILES:
        with (folder / name).open(newline="", encoding="utf-8") as file:
            tables.append([(row["text"], row["category"]) for row in csv.DictReader(file)])
    classes = {category for _, category in tables[0][:count]}
    for name, rows in zip(_FILES, tables):
        with (to / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "category"), *[row for row in rows if row[1] in classes][:count]])


def disagreement(ours: Epoch, theirs: Epoch, is_whole: bool) -> str | None:
    """The accuracy after a few steps is mostly chance, so only a whole epoch's is compared."""
    if ours.steps != theirs.steps:
        return "take the same number of steps"
    if not abs(ours.train_loss / theirs.train_loss - 1) <= _LOSS_TOLERANCE:
        return "have the same training loss"
    if is_whole and abs(ours.accuracy - theirs.accuracy) > _ACCURACY_TOLERANCE:
        return "reach the same accuracy"
    return None


def race(folder: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    print(f"\nMiniLM on BANKING77, timed by {'CPU time' if arguments.cpu_time else 'the wall clock'}")
    print(f"{'':22}{'Steps':>6}{'Epoch, s':>10}{'Command, s':>12}{'Peak MB':>9}{'Mean loss':>11}{'Accuracy':>10}")
    # On fewer rows, the warm-up keeps its fifth of the steps.
    warmup = min(_WARMUP_STEPS, arguments.rows // _BATCH // 5) if arguments.rows else _WARMUP_STEPS
    own, stock, overrides = [], [], [f"schedule.warmup_steps={warmup}", *arguments.overrides]
    for _ in range(arguments.rounds):
        own.append(_printed("ipu-core", ours(folder, scratch, overrides, arguments.cpu_time)))
        stock.append(_printed("transformers.Trainer", theirs(folder, scratch, warmup, arguments.cpu_time)))
        if failure := disagreement(own[-1], stock[-1], is_whole=not arguments.rows):
            sys.exit(f"The two runs did not {failure}.")
    epochs = ratios([each.seconds for each in stock], [each.seconds for each in own])
    commands = ratios([each.command_seconds for each in stock], [each.command_seconds for each in own])
    partial = f"only {arguments.rows} rows" if arguments.rows else ""
    print(_HEADING, Row("The training epoch", epochs, TARGET, unjudged=partial), sep="\n")
    print(Row("The whole command", commands, TARGET, unjudged="the target is the epoch's"))


def _printed(name: str, epoch: Epoch) -> Epoch:
    print("{:22}{:6}{:10.1f}{:12.1f}{:9.0f}{:11.3f}{:10.3f}".format(name, *epoch), flush=True)
    return epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="with train.csv and test.csv")
    parser.add_argument("--rows", type=int, help="train on only the first so many")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="time by each process's CPU time, on a busy machine")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="for our run")
    arguments = parser.parse_args()
    if arguments.folder is None:
        print(f"\n{_HEADING}\n{Row('The training epoch', [], TARGET)}")
        print("It is left out, since no folder was given. Use `make bench BANKING77=FOLDER_WITH_THE_CSV_FILES`.")
        return
    if missing := [name for name in _FILES if not (arguments.folder / name).is_file()]:
        parser.error(f"{arguments.folder} has no {' or '.join(missing)}.")
    if arguments.rounds < 1 or (arguments.rows is not None and arguments.rows < 2 * _BATCH):
        parser.error(f"It needs at least one round, and {2 * _BATCH} rows.")
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.rows:
            copy_first_rows(arguments.folder, arguments.rows, Path(scratch))
        race(Path(scratch) if arguments.rows else arguments.folder.resolve(), Path(scratch), arguments)


if __name__ == "__main__":
    main()
