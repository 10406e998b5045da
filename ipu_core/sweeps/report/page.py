"""A comparison as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from typing import Any, Iterable, Iterator

from ipu_core.config.parse import spell
from ipu_core.runs.folder import METRICS
from ipu_core.sweeps.results import Result

from . import tables
from .charts import Point, Series, chart, escaped
from .comparison import Comparison, Group

_MOST_POINTS = 120
_MOST_TICKS = 8
_MOST_IN_A_KEY = 10
# Okabe and Ito's, which colour-blind readers can tell apart, and then three more that are unlike them.
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#777777",
    "#332288",
    "#882255",
    "#999933",
)
_CURVES_NOTE = (
    f"A line for each run, finished or not, in its row's colour. Past {_MOST_POINTS} points, neighbours are averaged."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1400px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin: 1.6em 0 .2em } h1, li, figcaption { overflow-wrap: anywhere }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: left; border-bottom: 1px solid #ddd; white-space: nowrap }
.note, figcaption { color: #555; font-size: .88em } figure { margin: 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 1em }
svg text { font-size: 11px; fill: #444 } svg .name { font-size: 13px; text-anchor: middle }
.grid { stroke: #e8e8e8 } .axis { stroke: #999; fill: none }
.series polyline { fill: none; stroke: currentColor; stroke-width: 1.5 } .series:hover polyline { stroke-width: 4 }
.series circle { fill: currentColor; opacity: .65 }
"""


def as_html(comparison: Comparison, title: str) -> str:
    heading, *rows = tables.cells(comparison)
    table = [f"<tr><th></th>{_each('th', heading)}</tr>"]
    table += [f"<tr><td>{_swatch(_colour(n))}</td>{_each('td', row)}</tr>" for n, row in enumerate(rows)]
    notes = _each("li", tables.troubles(comparison))
    scores = [name for name in comparison.scores if name.startswith("val_")]
    effects = [_against(comparison, setting, score) for setting in comparison.settings for score in scores]
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escaped(title)}</title><style>{_STYLE}</style></head><body><h1>{escaped(title)}</h1>",
        f'<div class="table"><table>{"".join(table)}</table></div>',
        f'<div class="note">{_each("p", tables.legend(comparison))}</div>',
        f"<ul>{_each('li', tables.findings(comparison))}</ul>",
        f"<h2>Runs that need a look</h2><ul>{notes}</ul>" if notes else "",
        _section("Learning curves", _CURVES_NOTE, _curves(comparison)),
        _section(
            "Scores against settings",
            "A dot for each finished run. A line joins the means of rows that differ only in that setting. "
            "The colours are each chart's own, and not the table's.",
            effects,
        ),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escaped(text)}</{tag}>" for text in texts)


def _section(heading: str, note: str, figures: Iterable[str]) -> str:
    content = "\n".join(f"<figure>{each}</figure>" for each in figures if each)
    return content and f'<h2>{heading}</h2><p class="note">{note}</p><div class="charts">{content}</div>'


def _colour(number: int) -> str:
    return (
        _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137.5 % 360:.0f},60%,{30 + number % 3 * 12}%)"
    )


def _swatch(colour: str) -> str:
    return f'<span style="color:{colour}">■</span>'


def _curves(comparison: Comparison) -> Iterator[str]:
    series: dict[str, list[Series]] = {name: [] for name in ("train_loss", *comparison.scores)}
    for number, group in enumerate(comparison.groups):
        for run in group.runs:
            name = f"{tables.label(group.settings)}, seed {run.values.get('seed')}"
            for metric, points in _history(run, series).items():
                line = _thinned(points)
                series[metric].append(Series(name, _colour(number), line, line if len(line) == 1 else ()))
    return (chart(each, "step", metric) for metric, each in series.items())


def _history(run: Result, names: Iterable[str]) -> dict[str, list[Point]]:
    history: dict[str, list[Point]] = {name: [] for name in names}
    with contextlib.suppress(OSError), (run.path / METRICS).open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # A crash can cut one short.
                line = json.loads(text)
                for name in (name for name in history if _is_number(line.get(name)) and _is_number(line["step"])):
                    history[name].append((line["step"], line[name]))
    return history


def _thinned(points: list[Point]) -> list[Point]:
    """A long run's neighbouring steps are averaged."""
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in part), statistics.fmean(y for _, y in part)) for part in parts]


def _against(comparison: Comparison, setting: str, score: str) -> str:
    groups = [group for group in comparison.groups if setting in group.settings and group.scores(score)]
    places, ticks = _axis([group.settings[setting] for group in groups])
    alike: dict[str, list[tuple[float, Group]]] = {}
    for place, group in zip(places, groups):
        others = {name: value for name, value in group.settings.items() if name != setting}
        alike.setdefault(tables.label(others), []).append((place, group))
    series = [
        Series(
            name,
            _colour(number),
            sorted((place, statistics.fmean(group.scores(score))) for place, group in members),
            [(place, each) for place, group in members for each in group.scores(score)],
        )
        for number, (name, members) in enumerate(alike.items())
    ]
    key = "<br>".join(f"{_swatch(each.colour)} {escaped(each.name)}" for each in series)
    caption = f"<figcaption>{key}</figcaption>" if 1 < len(series) <= _MOST_IN_A_KEY else ""
    return chart(series, setting, score, ticks) + caption


def _axis(values: list[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's place, and the ticks. Numbers over more than a decade are placed by their logarithm."""
    if not values or not all(map(_is_number, values)):
        names = list(dict.fromkeys(map(spell, values)))
        return [names.index(spell(value)) for value in values], list(enumerate(names))
    is_log = min(values) > 0 and max(values) > 10 * min(values)
    places = [math.log10(value) if is_log else value for value in values]
    ticks: list[tuple[float, str]] = []
    for place, value in sorted(zip(places, values)):
        if not ticks or place - ticks[-1][0] > (max(places) - min(places)) / _MOST_TICKS:
            ticks.append((place, f"{value:.3g}" if isinstance(value, float) else str(value)))
    return places, ticks


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300
