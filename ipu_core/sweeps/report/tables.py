"""A comparison as text: for the terminal, as Markdown, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import json
import shutil
from typing import Iterator, NamedTuple, Sequence

from ipu_core.config import InputError
from ipu_core.config.parse import parse_section, spell
from ipu_core.config.schema import Require
from ipu_core.runs import outcome
from ipu_core.sweeps.results import NOT_STARTED, Result
from ipu_core.sweeps.scores import higher_is_better
from ipu_core.sweeps.text import for_markdown, for_spreadsheet, printable

from . import cautions, context
from .comparison import SPEED, Comparison, Group, label
from .estimates import CONFIDENCE, Difference, Statistic

STAR = "*"
TIED = "tied"
_MEANS = "Each score is the mean ± the sample standard deviation over a row's finished runs."
_TEST = "The test split, scored once with each run's best checkpoint."
_USUAL_STATUSES = ("finished", "failed", "diverged")


class Table(NamedTuple):
    rows: list[list[str]]  # The heading, and then one for each group.
    text_columns: int  # The others hold numbers.
    note: str


def all_tables(comparison: Comparison, with_speed: bool = True) -> list[Table]:
    """The tables that people read. Test scores stand apart from those by which settings are chosen."""
    test = [name for name in comparison.scores if name.startswith("test_")]
    others = [name for name in comparison.scores if name not in test]
    tables: list[Table] = []
    for scores, about in ((others, ""), (test, f"{_TEST} ")):
        if scores:
            tables.append(_means(comparison, scores, about, with_speed and not tables))
            tables += [] if comparison.baseline is None else [_differences(comparison, scores)]
    return tables


def _means(comparison: Comparison, scores: Sequence[str], about: str, with_speed: bool) -> Table:
    rows = [[*comparison.settings, "runs", *scores, "samples/s"]]
    for group in comparison.groups:
        statuses = ", ".join(f"{count} {status}" for status, count in group.statuses.items())
        speed = group.statistic(SPEED)
        rows.append(
            [
                *_setting_cells(comparison, group),
                statuses,
                *(_mean_and_spread(group.statistic(name)) for name in scores),
                format(speed.mean, ",.0f" if speed.mean >= 100 else ".3g") if speed else "",
            ]
        )
    return Table(rows if with_speed else [row[:-1] for row in rows], len(comparison.settings) + 1, about + _MEANS)


def _differences(comparison: Comparison, scores: Sequence[str]) -> Table:
    rows = [[*comparison.settings, "pairs", *scores]]
    for group in comparison.groups:
        pairs = "baseline" if group.is_baseline else str(len(group.paired_seeds))
        rows.append([*_setting_cells(comparison, group), pairs, *(_interval(group.difference(x)) for x in scores)])
    note = (
        f"Each score minus that of {label(comparison.baseline or {})} with the same seed: the mean over the pairs, and "
        f"its {CONFIDENCE:.0%} confidence interval by Student's t. A star marks one that excludes 0, with no "
        "correction for the number of comparisons."
    )
    return Table(rows, len(comparison.settings) + 1, note)


def setting(comparison: Comparison) -> list[str]:
    """What the tables were measured on."""
    found = context.describe([run for group in comparison.groups for run in group.runs])
    speed = " An emulated speed says nothing of a real IPU's." if found["emulated"] else ""
    return [f"Device: {found['ran_on']}.{speed}", f"Data: {found['dataset']}."] if found["ran_on"] else []


def is_on_hardware(comparison: Comparison) -> bool:
    return context.describe([run for group in comparison.groups for run in group.runs])["emulated"] is False


def verdicts(comparison: Comparison) -> Iterator[str]:
    """The best rows by the validation scores whose direction we know. A row with unfinished runs says so."""
    for name in (name for name in comparison.scores if name.startswith("val_") and higher_is_better(name) is not None):
        word, choose = ("Highest", max) if higher_is_better(name) else ("Lowest", min)
        scored = [(each, group) for group in comparison.groups for each in [group.statistic(name)] if each]
        if len(scored) > 1 and not (name in ("val_loss", "val_perplexity") and cautions.loss_settings(comparison)):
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
    parts = [[*_in_columns(table), printable(table.note)] for table in all_tables(comparison)]
    parts[-1] += map(printable, setting(comparison))
    parts += [list(map(printable, lines(comparison))) for lines in (findings, troubles)]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _in_columns(table: Table) -> Iterator[str]:
    """A table that is wider than the terminal goes on below, with its settings again."""
    columns = [list(map(printable, column)) for column in zip(*table.rows)]
    columns = [[cell.ljust(width) for cell in column] for column in columns for width in [max(map(len, column))]]
    names, room = columns[: table.text_columns - 1], shutil.get_terminal_size((10**9, 0)).columns
    blocks = [columns[: table.text_columns + 1]]
    for column in columns[table.text_columns + 1 :]:
        if sum(len(each[0]) + 2 for each in blocks[-1]) + len(column[0]) > room:
            blocks.append(list(names))
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        yield from [""] if number else []
        yield from ("  ".join(row).rstrip() for row in zip(*block))


def as_markdown(comparison: Comparison) -> str:
    parts = []
    for table in all_tables(comparison):
        heading, *rows = (f"| {' | '.join(map(for_markdown, row))} |" for row in table.rows)
        parts += [[heading, "|---" * len(table.rows[0]) + "|", *rows], [for_markdown(table.note)]]
    best, notes = ([f"- {for_markdown(each)}" for each in lines(comparison)] for lines in (findings, troubles))
    parts += [[for_markdown(each)] for each in setting(comparison)]
    parts += [best, ["Runs that need a look:"] if notes else [], notes]
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"


def as_csv(comparison: Comparison) -> str:
    statuses = list(dict.fromkeys([*_USUAL_STATUSES, *(each for g in comparison.groups for each in g.statuses)]))
    measures = [(name, part) for name in (*comparison.scores, SPEED) for part in ("mean", "std", "min", "max")]
    compared = [(name, part) for name in _compared(comparison) for part in Difference._fields]
    figure_names = [*(f"{x}_{part}" for x, part in measures), *(f"{x}_difference_{part}" for x, part in compared)]
    baseline = [] if comparison.baseline is None else ["baseline"]
    rows = [[*comparison.settings, "runs", *statuses, *figure_names, *baseline, "seeds", "cautions"]]
    rows[0] += context.describe([])
    for group in comparison.groups:
        counts = [len(group.runs), *(group.statuses.get(status, 0) for status in statuses)]
        numbers = [*counts, *(getattr(group.statistic(name), part, None) for name, part in measures)]
        numbers += [getattr(group.difference(name), part, None) for name, part in compared]
        against = [label(group.baseline.settings) if group.baseline else "" for _ in baseline]
        seeds = " ".join(spell(run.values["seed"]) for run in group.runs if "seed" in run.values)
        figures = ("" if n is None else repr(n) for n in numbers)
        where = ("" if each is None else spell(each) for each in context.describe(group.runs).values())
        notes = " ".join(_cautions(comparison, group))
        rows.append([*_setting_cells(comparison, group), *figures, *against, seeds, notes, *where])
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
            **({} if comparison.baseline is None else _against_baseline(comparison, group)),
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


def _compared(comparison: Comparison) -> list[str]:
    return [] if comparison.baseline is None else comparison.scores


def _against_baseline(comparison: Comparison, group: Group) -> dict[str, object]:
    differences = {name: group.difference(name) for name in comparison.scores}
    return {
        "is_baseline": group.is_baseline,
        "baseline": group.baseline and group.baseline.settings,
        "differences": {name: each._asdict() for name, each in differences.items() if each},
    }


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


def _interval(difference: Difference | None) -> str:
    if difference is None:
        return ""
    values = [each for each in difference[:3] if each is not None]
    if not any(values):  # In every pair, which leaves no spread to make an interval from.
        return TIED
    style = "+.4f" if 0.001 <= max(map(abs, values)) < 1e5 else "+.2g"
    # Never a false 0, which at an end of the interval would hide on which side it lies.
    mean, *ends = (format(each, style if float(format(each, style)) else "+.1g") if each else "0" for each in values)
    return f"{mean} [{', '.join(ends)}]{STAR if difference.excludes_zero else ''}" if ends else mean


def _trouble(run: Result) -> str:
    if run.status != "finished" or run.exit_code != outcome.REQUIREMENT_MISSED:
        return f"{run.status}. {run.error}".strip()
    try:
        missed = outcome.missed_requirements(parse_section(Require, "require", run.values.get("require")), run.summary)
    except InputError:
        missed = []
    return f"missed a requirement. {'; '.join(missed)}".strip()
