"""The report's charts, as SVG: learning curves, and scores against settings."""

from __future__ import annotations

import colorsys
import contextlib
import math
import statistics
from typing import Any, Iterator, NamedTuple, Sequence

from ipu_core import pages
from ipu_core.config.parse import spell
from ipu_core.runs.folder import read_metrics
from ipu_core.sweeps.text import printable

from .comparison import Comparison, Group
from .tables import label

MOST_POINTS = 120
_MOST_TICKS = 8
_LABEL_CHARACTERS = 48  # As many as fit side by side under a chart.
# Okabe and Ito's, which colour-blind readers can tell apart, and then three more that are unlike them.
_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #777777 #332288 #882255 #999933"


class _Series(NamedTuple):
    name: str
    colour: str
    line: Sequence[tuple[float, float]]
    dots: Sequence[tuple[float, float]]


class Chart(NamedTuple):
    svg: str
    series: Sequence[_Series]


def colour(number: int) -> str:
    from matplotlib.colors import to_hex

    first, later = _COLOURS.split(), colorsys.hls_to_rgb(number * 0.382 % 1, 0.3 + number % 3 * 0.12, 0.6)
    return first[number] if number < len(first) else to_hex(later)


def learning_curves(comparison: Comparison) -> Iterator[Chart]:
    """A chart for each score, with a line for each run."""
    series: dict[str, list[_Series]] = {score: [] for score in ("train_loss", *comparison.scores)}
    for number, group in enumerate(comparison.groups):
        for run in group.runs:
            name, metrics = printable(f"{label(group.settings)}, seed {run.values.get('seed')}"), []
            with contextlib.suppress(OSError):
                metrics = [each for each in read_metrics(run.path) if _is_number(each["step"])]
            for score in series:
                line = _thinned([(each["step"], each[score]) for each in metrics if _is_number(each.get(score))])
                series[score] += [_Series(name, colour(number), line, line if len(line) == 1 else ())] if line else []
    return (_chart(each, "step", score) for score, each in series.items() if each)


def scores_against_settings(comparison: Comparison) -> Iterator[Chart]:
    for setting in comparison.settings:
        for score in (name for name in comparison.scores if name.startswith("val_")):
            groups = [group for group in comparison.groups if setting in group.settings and group.scores(score)]
            if groups:
                yield _against(groups, setting, score)


def _against(groups: Sequence[Group], setting: str, score: str) -> Chart:
    places, ticks = _axis([group.settings[setting] for group in groups])
    alike: dict[str, list[tuple[float, list[float]]]] = {}
    for place, group in zip(places, groups):
        others = {name: value for name, value in group.settings.items() if name != setting}
        alike.setdefault(label(others), []).append((place, group.scores(score)))
    series = [
        _Series(
            printable(name),
            colour(number),
            sorted((place, statistics.fmean(scores)) for place, scores in members),
            [(place, each) for place, scores in members for each in scores],
        )
        for number, (name, members) in enumerate(alike.items())
    ]
    return _chart(series, setting, score, ticks)


def _chart(series: Sequence[_Series], x_name: str, y_name: str, ticks: Sequence[tuple[float, str]] = ()) -> Chart:
    with pages.new_chart(5, 3.2, left=0.17, right=0.95, bottom=0.16, top=0.95) as axes:
        for each in series:
            for points, style in ((each.line, "-"), (each.dots, "o")):
                axes.plot(*zip(*points) if points else ([], []), style, c=each.colour, ms=4, **pages.tooltip(each.name))
        low, high = axes.dataLim.intervaly
        if 0 < low < high / 100:  # One run that blows up must not flatten the rest.
            axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.6g}")
        if ticks:
            room = max(5, _LABEL_CHARACTERS // len(ticks))
            places, texts = [place for place, _ in ticks], [printable(text) for _, text in ticks]
            axes.set_xticks(places, [text if len(text) <= room else f"…{text[1 - room :]}" for text in texts])
            for tick, text in zip(axes.get_xticklabels(), texts):
                tick.set(**pages.tooltip(text))
            axes.margins(x=0.12)
        else:
            axes.locator_params("x", integer=True, nbins=6, min_n_ticks=1)
        axes.set(xlabel=printable(x_name), ylabel=printable(y_name))
        axes.grid(axis="y", alpha=0.3)
        return Chart(pages.as_svg(axes, printable(f"{y_name} against {x_name}")), series)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Average a long run's neighbouring steps."""
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in part), statistics.fmean(y for _, y in part)) for part in parts]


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
