"""What would make a report's numbers mean less than they seem to."""

from __future__ import annotations

import collections
from typing import Iterator

from ipu_core import objects
from ipu_core.config.parse import spell
from ipu_core.config.resuming import PROCESS_COUNTS
from ipu_core.runs.code import recorded_code
from ipu_core.sweeps.results import Result

from .comparison import Comparison, Group
from .history import edited_files, process_counts

_LOSS_SETTINGS = (
    *("task", "task._target_", "task.loss", "task.class_weights", "task.label_smoothing"),
    *("data.target", "data.tokenizer", "data.vocabulary_size"),
)


def of_group(comparison: Comparison, group: Group) -> Iterator[str]:
    finished = _finished(group)
    seeds = collections.Counter(spell(run.values.get("seed")) for run in finished)
    for seed, count in seeds.items():
        if count > 1:
            yield f"{count} runs have seed {seed}, so that seed weighs more and the spread may be too small."
    given = " and ".join(objects.groups_in(finished[0].values)) if len(finished) > 1 else ""
    if given:
        yield f"The {given} of these runs came from Python objects, which may have differed between them."
    unrecorded = sum(not recorded_code(run.summary) for run in finished)
    if 0 < unrecorded < len(finished):
        yield f"{unrecorded} of the runs did not record their code, which may differ from the others'."
    for name in comparison.scores:
        count = len(group.scores(name))
        if 0 < count < len(finished):
            yield f"{name} is from only {count} of the {len(finished)} finished runs."
    if comparison.baseline is not None and finished and not group.is_baseline:
        yield from _of_pairs(comparison, group)


def _of_pairs(comparison: Comparison, group: Group) -> Iterator[str]:
    if group.baseline is None:
        yield "No single row of the baseline has its other settings, so it is compared with none."
        return
    seeds = {spell(run.values.get("seed")) for run in (*group.runs, *group.baseline.runs)}
    paired = len(group.paired_seeds)
    if paired < len(seeds):
        yield f"Only {paired} of {len(seeds)} seeds finished both here and in the baseline. Only those are compared."
    for name in comparison.scores:
        count = len(group.differences(name))
        if 0 < count < paired:
            yield f"The difference in {name} is from only {count} of the {paired} pairs."


def loss_settings(comparison: Comparison) -> list[str]:
    """Those in which the rows differ, and which change what a loss measures."""
    return [name for name in comparison.settings if name in _LOSS_SETTINGS]


def of_all(comparison: Comparison) -> Iterator[str]:
    finished = [run for group in comparison.groups for run in _finished(group)]
    edited = edited_files(finished)
    if edited:
        yield f"The runs used different versions of {', '.join(edited)}."
    if _differ(finished, "val_samples") or _differ(finished, "classes"):
        yield "The runs' validation sets differ in size or classes, so their scores may not compare."
    tests = {str(data.get("test_fingerprint")) for data in map(_data, finished) if data.get("test_fingerprint")}
    if _differ(finished, "test_samples") or len(tests) > 1:
        yield "The runs' test sets differ, so their test scores may not compare."
    changing = " and ".join(loss_settings(comparison))
    if changing:
        yield f"What a loss measures depends on {changing}, so the rows' losses may not compare."
    if _differ(finished, "threads") or _differ(finished, "processor"):
        yield "The runs had different thread counts or processors, so their speeds do not compare."
    elif _differ_in_processes(comparison, finished):
        yield "The runs had different numbers of processes, so their speeds do not compare."


def _differ_in_processes(comparison: Comparison, runs: list[Result]) -> bool:
    """In a way that the table does not show."""
    is_shown = any(name in comparison.settings for name in PROCESS_COUNTS)
    return not is_shown and len({repr(process_counts(run)) for run in runs}) > 1


def _finished(group: Group) -> list[Result]:
    return [run for run in group.runs if run.status == "finished"]


def _data(run: Result) -> dict[str, object]:
    data = run.summary.get("data")
    return data if isinstance(data, dict) else {}


def _differ(runs: list[Result], name: str) -> bool:
    return len({repr(run.summary[name]) for run in runs if run.summary.get(name)}) > 1
