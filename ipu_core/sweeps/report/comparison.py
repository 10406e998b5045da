"""Runs in groups that differ only in their seed, and what tells the groups apart."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_core.config import InputError, groups
from ipu_core.config.errors import nearest
from ipu_core.config.parse import parse, spell
from ipu_core.config.resuming import PROCESS_COUNTS, flatten
from ipu_core.config.schema import Component
from ipu_core.runs.scores import other_scores
from ipu_core.sweeps.results import Result
from ipu_core.sweeps.scores import higher_is_better, main_scores, scores_among
from ipu_core.sweeps.text import printable

from . import history
from .estimates import Difference, Statistic, difference_of, statistic_of

SPEED = "samples_per_second"
_NOT_SETTINGS = ("seed", "sweep", "logger.name", *PROCESS_COUNTS)
_MOST_OWN_DRAWN = 4
_Settings = Mapping[str, Any]


@dataclasses.dataclass(eq=False)
class Group:
    settings: dict[str, Any]  # Only those in which groups differ, and which this one has.
    runs: list[Result]
    is_baseline: bool = False
    baseline: Group | None = None  # What it is compared with.

    def scores(self, name: str) -> list[float]:
        return [score for score in (run.score(name) for run in self.runs) if score is not None]

    def statistic(self, name: str) -> Statistic | None:
        scores = self.scores(name)
        return statistic_of(scores) if scores else None

    def by_seed(self, name: str) -> dict[str, float]:
        """Runs with one seed are no independent trials, so they count as one, with their mean."""
        scores: dict[str, list[float]] = {}
        for run in self.runs:
            score = run.score(name)
            if score is not None:
                scores.setdefault(spell(run.values.get("seed")), []).append(score)
        return {seed: statistic_of(each).mean for seed, each in scores.items()}

    def differences(self, name: str) -> list[float]:
        """Its score minus its baseline's, for each seed that both finished."""
        others = self.baseline.by_seed(name) if self.baseline else {}
        return [score - others[seed] for seed, score in self.by_seed(name).items() if seed in others]

    def difference(self, name: str) -> Difference | None:
        differences = self.differences(name)
        return difference_of(differences) if differences else None

    @property
    def finished_seeds(self) -> set[str]:
        return {spell(run.values.get("seed")) for run in self.runs if run.status == "finished"}

    @property
    def paired_seeds(self) -> set[str]:
        return self.finished_seeds & self.baseline.finished_seeds if self.baseline else set()

    @property
    def statuses(self) -> dict[str, int]:
        return dict(collections.Counter(run.status for run in self.runs))


class Comparison(NamedTuple):
    settings: list[str]
    scores: list[str]
    groups: list[Group]
    drawn: list[str]  # The scores that get figures.
    baseline: dict[str, Any] | None = None  # The settings that mark the rows with which others are compared.

    @property
    def drawn_results(self) -> list[str]:
        """The training loss gets only its curve, unless it is all there is."""
        return [name for name in self.drawn if name != "train_loss"] or self.drawn

    def showing(self, scores: Sequence[str]) -> Comparison:
        for name in (name for name in scores if name not in self.scores):
            meant = nearest(name, self.scores)
            advice = f"Did you mean {meant}?" if meant else f"They have {', '.join(self.scores)}."
            raise InputError(printable(f"--scores: the finished runs have no {name!r}. {advice}"))
        return self._replace(scores=list(dict.fromkeys(scores)), drawn=list(dict.fromkeys(scores)))


def label(settings: _Settings) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in settings.items()) or "all runs"


def compare(results: Sequence[Result]) -> Comparison:
    known = [result for result in results if result.values]
    rows = _with_what_happened(known, _shortened(known, [_flat(result.values) for result in known]))
    names = _differing(rows)
    settings = {result.path: row for result, row in zip(known, rows)}
    found: dict[str, Group] = {}
    for result in results:
        row = settings[result.path] if result.values else dict(_typed(result))
        own = {name: row[name] for name in names if name in row}
        found.setdefault(spelled([own, not result.values]), Group(own, [])).runs.append(result)
    measured = {name for run in results for name in run.summary if run.score(name) is not None}
    val, test = scores_among(measured, "val"), scores_among(measured, "test")
    others = sorted({name for run in results for name in other_scores(run.summary)} & measured)
    main = main_scores(val, "val") if measured else ["val_loss"]
    own_scores = [*(name for name in val if higher_is_better(name) is None), *others][:_MOST_OWN_DRAWN]
    drawn = ["train_loss", *main, *own_scores, *main_scores(test, "test")[:1]]
    return Comparison(names, [*val, *others, "train_loss", *test], list(found.values()), drawn)


def _with_what_happened(results: Sequence[Result], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Equal configs do not make equal experiments, so more columns keep apart the runs that a mean must not pool."""
    devices = [result.summary.get("device") for result in results]
    if len({str(device) for device in devices if device}) > 1:  # device=auto must not pool an IPU with its emulation.
        rows = [{**row, "device": device or row.get("device")} for row, device in zip(rows, devices)]
    earlier = map(history.earlier_settings, results)
    rows = [{**row, "before_resume": each} if each else row for row, each in zip(rows, earlier)]
    names, fingerprints = _differing(rows), list(map(history.data_fingerprint, results))
    read = {(spelled([row.get(name) for name in names]), str(each)) for row, each in zip(rows, fingerprints) if each}
    if len(read) > len(dict(read)):  # The same settings read different data.
        rows = [{**row, "data_fingerprint": each} if each else row for row, each in zip(rows, fingerprints)]
    if history.edited_files(results):
        versions = history.code_versions(results, [spelled([row.get(name) for name in names]) for row in rows])
        rows = [{**row, "code": each} if each else row for row, each in zip(rows, versions)]
    return _with_process_counts(results, rows)


def _with_process_counts(results: Sequence[Result], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """They change no score, so they keep runs apart only where a seed was run with several, as to compare speeds."""
    for key in ("ipu.stage_processes", "processes"):  # The second may follow from the first.
        names, counts = _differing(rows), [history.process_counts(result)[key] for result in results]
        trials = (spelled([run.values.get("seed"), *map(row.get, names)]) for run, row in zip(results, rows))
        tried = set(zip(trials, map(spelled, counts)))
        if len(tried) > len(dict(tried)):
            rows = [{**row, key: count} for row, count in zip(rows, counts)]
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
        return _opened({"_target_": section.target, **section.arguments})
    return dict(flatten(section)) if dataclasses.is_dataclass(section) else section


def _opened(arguments: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """An argument that is a target too, such as a module's `net`, has settings of its own."""
    opened: dict[str, Any] = {}
    for name, value in arguments.items():
        is_target = isinstance(value, dict) and "_target_" in value
        opened.update(_opened(value, f"{prefix}{name}.") if is_target else {f"{prefix}{name}": value})
    return opened


def spelled(value: Any) -> str:
    """Equal for equal values, 1 and 1.0 among them."""
    return repr(json.loads(json.dumps(value, default=str, skipkeys=True), parse_int=_as_float))


def _as_float(digits: str) -> float | int:
    return float(digits) if abs(int(digits)) < 2**53 else int(digits)


def _differing(rows: Sequence[_Settings]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if len({spelled(row.get(name)) for row in rows}) > 1]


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
def shipped_settings(group: str) -> dict[str, dict[str, Any]]:
    def flat(own: dict[str, Any]) -> dict[str, Any]:
        products = own.pop("products") if group == "precision" else {}  # The one section within a section.
        return {f"{group}.{k}": v for k, v in {**own, **{f"products.{k}": v for k, v in products.items()}}.items()}

    return {name: flat(own) for name, own in groups.shipped_options(group).items()}


def _nearest_option(group: str, row: _Settings) -> str | None:
    options, target = shipped_settings(group), row.get(f"{group}._target_")
    fitting = [name for name, own in options.items() if own.get(f"{group}._target_") == target]
    distances = {name: (sum(row.get(k) != v for k, v in options[name].items()), len(name)) for name in fitting}
    return min(distances, key=distances.__getitem__, default=target and str(target))


def _is_explained(group: str, key: str, labels: Sequence[Any], rows: Sequence[_Settings]) -> bool:
    """Whether each run has its option's value. Of a user's own option, only its runs tell what that is."""
    seen: dict[str, Any] = {}
    for label, row in zip(labels, rows):
        if row.get(key) != shipped_settings(group).get(label, {}).get(key, seen.setdefault(label, row.get(key))):
            return False
    return True
