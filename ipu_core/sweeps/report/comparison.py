"""Runs in groups that differ only in their seed, and what tells the groups apart."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import statistics
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_core.config import InputError, groups
from ipu_core.config.parse import parse
from ipu_core.config.schema import Component
from ipu_core.sweeps.results import Result

from . import history

SPEED = "samples_per_second"
_NOT_SETTINGS = ("seed", "sweep", "logger.name")
_Settings = Mapping[str, Any]


class Statistic(NamedTuple):
    mean: float
    std: float | None  # Of the sample, so there is none for one run.
    min: float
    max: float
    count: int  # type: ignore[assignment]


@dataclasses.dataclass
class Group:
    settings: dict[str, Any]  # Only those in which groups differ, and which this one has.
    runs: list[Result]

    def scores(self, name: str) -> list[float]:
        return [score for score in (run.score(name) for run in self.runs) if score is not None]

    def statistic(self, name: str) -> Statistic | None:
        scores = self.scores(name)
        if not scores:
            return None
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        return Statistic(statistics.fmean(scores), spread, min(scores), max(scores), len(scores))

    @property
    def statuses(self) -> dict[str, int]:
        return dict(collections.Counter(run.status for run in self.runs))


class Comparison(NamedTuple):
    settings: list[str]
    scores: list[str]
    groups: list[Group]


def compare(results: Sequence[Result]) -> Comparison:
    known = [result for result in results if result.values]
    rows = _with_what_happened(known, _shortened(known, [_flat(result.values) for result in known]))
    names = _differing(rows)
    settings = {result.path: row for result, row in zip(known, rows)}
    found: dict[str, Group] = {}
    for result in results:
        row = settings[result.path] if result.values else dict(_typed(result))
        own = {name: row[name] for name in names if name in row}
        found.setdefault(_spelled([own, not result.values]), Group(own, [])).runs.append(result)
    measured = (name for run in results for name in run.summary if run.score(name) is not None)
    scores = sorted({name for name in measured if name.startswith("val_")} - {"val_samples"})
    return Comparison(names, [*scores, "train_loss"], list(found.values()))


def _with_what_happened(results: Sequence[Result], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Equal configs do not make equal experiments, so more columns keep apart the runs that a mean must not pool."""
    devices = [result.summary.get("device") for result in results]
    if len({str(device) for device in devices if device}) > 1:  # device=auto must not pool an IPU with its emulation.
        rows = [{**row, "device": device or row.get("device")} for row, device in zip(rows, devices)]
    earlier = map(history.earlier_settings, results)
    rows = [{**row, "before_resume": each} if each else row for row, each in zip(rows, earlier)]
    names, fingerprints = _differing(rows), list(map(history.data_fingerprint, results))
    read = {(_spelled([row.get(name) for name in names]), str(each)) for row, each in zip(rows, fingerprints) if each}
    if len(read) > len(dict(read)):  # The same settings read different data.
        rows = [{**row, "data_fingerprint": each} if each else row for row, each in zip(rows, fingerprints)]
    if history.edited_files(results):
        versions = history.code_versions(results, [_spelled([row.get(name) for name in names]) for row in rows])
        rows = [{**row, "code": each} if each else row for row, each in zip(rows, versions)]
    return rows


def _typed(result: Result) -> list[tuple[str, str]]:
    return [(key.lstrip("+"), value) for key, _, value in (each.partition("=") for each in result.overrides)]


def _flat(values: _Settings) -> dict[str, Any]:
    """With the keys that an older release left out, so that its runs join the groups of newer ones."""
    try:
        values = {name: _plain(each) for name, each in vars(parse(values)).items()}
    except InputError:
        values = dict(values)
    flat = {}
    for name, value in values.items():
        if name not in _NOT_SETTINGS:
            flat.update({f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {str(name): value})
    return {name: value for name, value in flat.items() if name not in _NOT_SETTINGS}


def _plain(section: Any) -> Any:
    if isinstance(section, Component):
        return {"_target_": section.target, **section.arguments}
    return vars(section) if dataclasses.is_dataclass(section) else section


def _spelled(value: Any) -> str:
    """Equal for equal values, 1 and 1.0 among them."""
    return repr(json.loads(json.dumps(value, default=str, skipkeys=True), parse_int=_as_float))


def _as_float(digits: str) -> float | int:
    return float(digits) if abs(int(digits)) < 2**53 else int(digits)


def _differing(rows: Sequence[_Settings]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if len({_spelled(row.get(name)) for row in rows}) > 1]


def _shortened(results: Sequence[Result], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Say `precision=fp16` in place of the keys that this option explains."""
    differing = _differing(rows)
    for group in dict.fromkeys(name.partition(".")[0] for name in differing if "." in name):
        keys = [name for name in differing if name.startswith(f"{group}.")]
        typed = [dict(_typed(result)).get(group) for result in results]
        labels = [label or _nearest_option(group, row) for label, row in zip(typed, rows)]
        left = [key for key in keys if not _is_explained(group, key, labels, rows)]
        is_shorter = len(left) + 1 < len(keys) or f"{group}._target_" in keys
        if len(set(labels)) > 1 and all(labels) and (all(typed) or is_shorter):
            dropped = set(keys) - set(left)
            rows = [_relabelled(row, group, label, dropped) for label, row in zip(labels, rows)]
    return rows


def _relabelled(row: _Settings, group: str, label: str | None, dropped: set[str]) -> dict[str, Any]:
    relabelled: dict[str, Any] = {}
    for name, value in row.items():
        relabelled.update({group: label} if name.startswith(f"{group}.") else {})
        relabelled.update({} if name in dropped else {name: value})
    return relabelled


@functools.lru_cache(maxsize=None)
def _options(group: str) -> dict[str, dict[str, Any]]:
    return {name: {f"{group}.{k}": v for k, v in own.items()} for name, own in groups.shipped_options(group).items()}


def _nearest_option(group: str, row: _Settings) -> str | None:
    options, target = _options(group), row.get(f"{group}._target_")
    fitting = [name for name, own in options.items() if own.get(f"{group}._target_") == target]
    distances = {name: (sum(row.get(k) != v for k, v in options[name].items()), len(name)) for name in fitting}
    return min(distances, key=distances.__getitem__, default=target and str(target))


def _is_explained(group: str, key: str, labels: Sequence[Any], rows: Sequence[_Settings]) -> bool:
    """Whether each run has its option's value. Of a user's own option, only its runs tell what that is."""
    seen: dict[str, Any] = {}
    for label, row in zip(labels, rows):
        if row.get(key) != _options(group).get(label, {}).get(key, seen.setdefault(label, row.get(key))):
            return False
    return True
