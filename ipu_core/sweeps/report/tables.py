"""A comparison as text: for the terminal, as Markdown, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import json
from typing import Any, Iterator, Mapping

from ipu_core.config.parse import spell
from ipu_core.runs import outcome
from ipu_core.sweeps.results import NOT_STARTED, Result
from ipu_core.sweeps.text import for_markdown, for_spreadsheet, printable

from . import cautions, context
from .comparison import SPEED, Comparison, Group, Statistic

_LEGEND = "Each score is the mean ± the sample standard deviation over a row's finished runs."
_USUAL_STATUSES = ("finished", "failed", "diverged")


def cells(comparison: Comparison) -> list[list[str]]:
    """The table that people read, with its heading first."""
    rows = [[*comparison.settings, "runs", *comparison.scores, "samples/s"]]
    for group in comparison.groups:
        statuses = ", ".join(f"{count} {status}" for status, count in group.statuses.items())
        speed = group.statistic(SPEED)
        rows.append(
            [
                *_setting_cells(comparison, group),
                statuses,
                *(_mean_and_spread(group.statistic(name)) for name in comparison.scores),
                format(speed.mean, ",.0f" if speed.mean >= 100 else ".3g") if speed else "",
            ]
        )
    return rows


def legend(comparison: Comparison) -> list[str]:
    """What the table shows, and what it was measured on."""
    found = context.describe([run for group in comparison.groups for run in group.runs])
    speed = " An emulated speed says nothing of a real IPU's." if found["emulated"] else ""
    return [_LEGEND, *([f"Device: {found['ran_on']}.{speed}", f"Data: {found['dataset']}."] if found["ran_on"] else [])]


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in settings.items()) or "all runs"


def verdicts(comparison: Comparison) -> Iterator[str]:
    """The best rows by the scores whose direction we know. A row with unfinished runs says so."""
    for name, word, choose in (("val_accuracy", "Highest", max), ("val_loss", "Lowest", min)):
        scored = [(each, group) for group in comparison.groups for each in [group.statistic(name)] if each]
        if len(scored) > 1:
            best, group = choose(scored, key=lambda pair: pair[0].mean)
            part = f", from {best.count} of its {len(group.runs)} runs" if best.count < len(group.runs) else ""
            ties = sum(each.mean == best.mean for each, _ in scored) - 1
            tied = f", tied with {ties} more" if ties else ""
            gaps = ((abs(each.mean - best.mean), max(each.std or 0, best.std or 0)) for each, _ in scored)
            near = sum(0 < gap <= spread for gap, spread in gaps)
            close = f", within a standard deviation of {near} more" if near else ""
            yield f"{word} {name}: {_mean_and_spread(best)} with {label(group.settings)}{part}{tied}{close}"


def findings(comparison: Comparison) -> Iterator[str]:
    """What stands under the table: the best rows, and any reason to doubt its numbers."""
    yield from verdicts(comparison)
    yield from (f"Caution: {each}" for each in cautions.of_all(comparison))
    for group in comparison.groups:
        yield from (f"Caution, for {label(group.settings)}: {each}" for each in cautions.of_group(comparison, group))


def troubles(comparison: Comparison) -> Iterator[str]:
    """The table has all there is to say of the jobs that have not started."""
    for group in comparison.groups:
        for run in (run for run in group.runs if run.exit_code and run.status != NOT_STARTED):
            settings = {**group.settings, **({"seed": run.values["seed"]} if "seed" in run.values else {})}
            name = label(settings) if run.values and settings else " ".join(run.overrides)
            yield f"{run.path}{f' ({name})' if name else ''}: {_trouble(run)}"


def as_terminal(comparison: Comparison) -> str:
    rows = [list(map(printable, row)) for row in cells(comparison)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    parts = (
        [*table, *map(printable, legend(comparison))],
        map(printable, findings(comparison)),
        map(printable, troubles(comparison)),
    )
    return "\n\n".join(filter(None, map("\n".join, parts)))


def as_markdown(comparison: Comparison) -> str:
    heading, *rows = (f"| {' | '.join(map(for_markdown, row))} |" for row in cells(comparison))
    rule = "|---" * (len(comparison.settings) + len(comparison.scores) + 2) + "|"
    best, notes = ([f"- {for_markdown(each)}" for each in lines(comparison)] for lines in (findings, troubles))
    said = ([for_markdown(each)] for each in legend(comparison))
    parts = ([heading, rule, *rows], *said, best, ["Runs that need a look:"] if notes else [], notes)
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"


def as_csv(comparison: Comparison) -> str:
    statuses = list(dict.fromkeys([*_USUAL_STATUSES, *(each for g in comparison.groups for each in g.statuses)]))
    measures = [(name, part) for name in (*comparison.scores, SPEED) for part in ("mean", "std", "min", "max")]
    figure_names = (f"{name}_{part}" for name, part in measures)
    rows = [[*comparison.settings, "runs", *statuses, *figure_names, "seeds", "cautions", *context.describe([])]]
    for group in comparison.groups:
        counts = [len(group.runs), *(group.statuses.get(status, 0) for status in statuses)]
        numbers = [*counts, *(getattr(group.statistic(name), part, None) for name, part in measures)]
        seeds = " ".join(spell(run.values["seed"]) for run in group.runs if "seed" in run.values)
        figures = ("" if n is None else repr(n) for n in numbers)
        setting = ("" if each is None else spell(each) for each in context.describe(group.runs).values())
        notes = " ".join(_cautions(comparison, group))
        rows.append([*_setting_cells(comparison, group), *figures, seeds, notes, *setting])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(for_spreadsheet, row) for row in rows)
    return text.getvalue()


def as_json(comparison: Comparison) -> str:
    names = (*comparison.scores, SPEED)
    rows = [
        {
            "settings": group.settings,
            "statuses": group.statuses,
            "cautions": _cautions(comparison, group),
            **context.describe(group.runs),
            **{name: each and each._asdict() for name in names for each in [group.statistic(name)]},
            "runs": [
                {
                    "path": run.path,
                    "seed": run.values.get("seed"),
                    "status": run.status,
                    "error": run.error or None,
                    **{name: run.score(name) for name in names},
                }
                for run in group.runs
            ],
        }
        for group in comparison.groups
    ]
    # JSON has no infinity, which a setting may be.
    return json.dumps(json.loads(json.dumps(rows, default=str, skipkeys=True), parse_constant=str), indent=2)


def _cautions(comparison: Comparison, group: Group) -> list[str]:
    return [*cautions.of_group(comparison, group), *cautions.of_all(comparison)]


def _setting_cells(comparison: Comparison, group: Group) -> list[str]:
    return [spell(group.settings[name]) if name in group.settings else "" for name in comparison.settings]


def _mean_and_spread(statistic: Statistic | None) -> str:
    if statistic is None:
        return ""
    style = ".4f" if 0.01 <= abs(statistic.mean) < 1e5 or statistic.mean == 0 else ".3g"
    mean, spread = format(statistic.mean, style), statistic.std
    if spread is None:
        return mean
    return f"{mean} ± {spread:{'.1g' if spread and not float(format(spread, style)) else style}}"  # Never a false 0.


def _trouble(run: Result) -> str:
    if run.status == "finished" and run.exit_code == outcome.REQUIREMENT_MISSED:
        require = run.values.get("require")
        bounds = {f"require.{k}": v for k, v in require.items() if v is not None} if isinstance(require, dict) else {}
        scores = {name: run.score(name) for name in ("val_accuracy", "val_loss") if run.score(name) is not None}
        found = " and ".join(f"{name} {value:.6g}" for name, value in scores.items())
        return f"missed a requirement, with {found} against {label(bounds)}"
    return f"{run.status}. {run.error}".strip()
