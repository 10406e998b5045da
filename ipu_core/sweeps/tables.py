"""A comparison as text: for the terminal, as Markdown, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import json
from typing import Any, Iterator, Mapping

from ipu_core.config.parse import spell
from ipu_core.runs import outcome

from .comparison import SPEED, Comparison, Group, Statistic
from .results import Result
from .text import for_markdown, for_spreadsheet, printable

LEGEND = "Each score is the mean ± the sample standard deviation over a row's finished runs."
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
            yield f"{word} {name}: {_mean_and_spread(best)} with {label(group.settings)}{part}{tied}"


def troubles(comparison: Comparison) -> Iterator[str]:
    for group in comparison.groups:
        for run in (run for run in group.runs if run.exit_code):
            settings = {**group.settings, **({"seed": run.values["seed"]} if "seed" in run.values else {})}
            yield f"{run.path}{f' ({label(settings)})' if settings else ''}: {_trouble(run)}"


def as_terminal(comparison: Comparison) -> str:
    rows = [list(map(printable, row)) for row in cells(comparison)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    parts = ([*table, LEGEND], map(printable, verdicts(comparison)), map(printable, troubles(comparison)))
    return "\n\n".join(filter(None, map("\n".join, parts)))


def as_markdown(comparison: Comparison) -> str:
    heading, *rows = (f"| {' | '.join(map(for_markdown, row))} |" for row in cells(comparison))
    rule = "|---" * (len(comparison.settings) + len(comparison.scores) + 2) + "|"
    best, notes = ([f"- {for_markdown(each)}" for each in lines(comparison)] for lines in (verdicts, troubles))
    parts = ([heading, rule, *rows], [LEGEND], best, ["Runs that need a look:"] if notes else [], notes)
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"


def as_csv(comparison: Comparison) -> str:
    statuses = list(dict.fromkeys([*_USUAL_STATUSES, *(each for g in comparison.groups for each in g.statuses)]))
    measures = [(name, part) for name in (*comparison.scores, SPEED) for part in ("mean", "std", "min", "max")]
    rows = [[*comparison.settings, "runs", *statuses, *(f"{name}_{part}" for name, part in measures), "seeds"]]
    for group in comparison.groups:
        counts = [len(group.runs), *(group.statuses.get(status, 0) for status in statuses)]
        numbers = [*counts, *(getattr(group.statistic(name), part, None) for name, part in measures)]
        seeds = " ".join(spell(run.values["seed"]) for run in group.runs if "seed" in run.values)
        rows.append([*_setting_cells(comparison, group), *("" if n is None else repr(n) for n in numbers), seeds])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(for_spreadsheet, row) for row in rows)
    return text.getvalue()


def as_json(comparison: Comparison) -> str:
    names = (*comparison.scores, SPEED)
    rows = [
        {
            "settings": group.settings,
            "statuses": group.statuses,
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


def _setting_cells(comparison: Comparison, group: Group) -> list[str]:
    return [spell(group.settings[name]) if name in group.settings else "" for name in comparison.settings]


def _mean_and_spread(statistic: Statistic | None) -> str:
    if statistic is None:
        return ""
    style = ".4f" if 0.01 <= abs(statistic.mean) < 1e5 or statistic.mean == 0 else ".3g"
    return " ± ".join(format(each, style) for each in (statistic.mean, statistic.std) if each is not None)


def _trouble(run: Result) -> str:
    if run.status == "finished" and run.exit_code == outcome.REQUIREMENT_MISSED:
        require = run.values.get("require")
        bounds = {f"require.{k}": v for k, v in require.items() if v is not None} if isinstance(require, dict) else {}
        scores = {name: run.score(name) for name in ("val_accuracy", "val_loss") if run.score(name) is not None}
        found = " and ".join(f"{name} {value:.6g}" for name, value in scores.items())
        return f"missed a requirement, with {found} against {label(bounds)}"
    return f"{run.status}. {run.error}".strip()
