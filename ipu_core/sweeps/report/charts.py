"""The report's figures: learning curves, scores against settings, and differences from a baseline."""

from __future__ import annotations

import contextlib
import math
import statistics
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from ipu_core import pages
from ipu_core.config.parse import spell
from ipu_core.runs.folder import read_metrics
from ipu_core.sweeps.results import Result
from ipu_core.sweeps.text import printable

from .comparison import Comparison, Group, label
from .drawing import GREY, Chart, Key, add_legend, new_panels, saved, shortened
from .estimates import CONFIDENCE, statistic_of

MOST_POINTS = 120
MOST_DIFFERENCES = 200  # In one figure. A PDF cannot be much taller.
_MOST_TICKS = 6
_DOT = {"marker": "o", "linestyle": "", "markersize": 2.5, "markeredgewidth": 0, "alpha": 0.45}


class _Curve(NamedTuple):
    name: str
    is_finished: bool
    steps: Sequence[float]
    means: Sequence[float]
    spreads: Sequence[float]  # Empty for one run.


def learning_curves(comparison: Comparison, key: Key) -> Iterator[Chart]:
    curves = {group: _curves(group, comparison.drawn) for group in comparison.groups}
    for score in comparison.drawn:
        groups = [group for group in comparison.groups if curves[group][score]]
        if not groups:
            continue
        panels = key.panels(groups)
        with new_panels(list(panels), "step", score) as grid:
            for axes, members in zip(grid, panels.values()):
                for group in members:
                    for curve in curves[group][score]:
                        _draw_curve(axes, curve, key, group)
            _scale(grid, [mean for group in groups for curve in curves[group][score] for mean in curve.means])
            grid[0].locator_params("x", integer=True, nbins=4, min_n_ticks=1)
            has_lines = any(len(curve.steps) > 1 for group in groups for curve in curves[group][score])
            add_legend(grid[0].figure, key, groups, key.line if has_lines else key.marker)
            yield saved(grid[0].figure, f"curve_{score}", f"{score} against step")


def scores_against_settings(comparison: Comparison, key: Key) -> Iterator[Chart]:
    for setting in comparison.settings:
        for score in comparison.drawn_results:
            groups = [group for group in comparison.groups if setting in group.settings and group.scores(score)]
            if groups:
                yield _against(groups, key, setting, score)


def differences(comparison: Comparison, key: Key) -> Iterator[Chart]:
    """A line for each row, from the top down as in the table."""
    for score in comparison.drawn_results:
        groups = [group for group in comparison.groups if group.differences(score)]
        if not 0 < len(groups) <= MOST_DIFFERENCES:
            continue
        x_name = f"{shortened(score)} minus that of {shortened(label(comparison.baseline or {}))}"
        with new_panels([""], "", "", height=0.2 * len(groups) + 0.2) as (axes,):
            axes.axvline(0, color="0.2", linewidth=0.6)
            for place, group in enumerate(groups):
                pairs, difference = group.differences(score), group.difference(score)
                assert difference is not None
                axes.plot(pairs, [place + 0.25] * len(pairs), color=key.colour(group), **_DOT)
                if difference.pairs > 1:
                    axes.plot([difference.low, difference.high], [place, place], color=key.colour(group))
                axes.plot(difference.mean, place, **key.marker(group), **_tooltip(group))
            axes.set_yticks(range(len(groups)), [shortened(label(group.settings)) for group in groups])
            axes.set(ylim=(len(groups) - 0.3, -0.6), xlabel=f"{x_name}\n({CONFIDENCE:.0%} interval, paired by seed)")
            axes.locator_params("x", nbins=5)
            axes.grid(axis="x", alpha=0.3, linewidth=0.5)
            yield saved(axes.figure, f"difference_{score}", x_name)


def _curves(group: Group, scores: Sequence[str]) -> dict[str, list[_Curve]]:
    """For each score, the mean of the finished runs, and each other run by itself."""
    read = [(run, _read(run, scores)) for run in group.runs]
    name, curves = label(group.settings), {}
    for score in scores:
        finished = [lines[score] for run, lines in read if run.status == "finished"]
        found = [
            _curve(f"{name}, seed {run.values.get('seed')}, {run.status}", False, [lines[score]])
            for run, lines in read
            if run.status != "finished"
        ]
        found.append(_curve(name, True, list(filter(None, finished))))
        curves[score] = [each for each in found if each.steps]
    return curves


def _read(run: Result, scores: Sequence[str]) -> dict[str, dict[float, float]]:
    metrics = []
    with contextlib.suppress(OSError):
        metrics = [each for each in read_metrics(run.path) if _is_number(each["step"])]
    return {name: {each["step"]: each[name] for each in metrics if _is_number(each.get(name))} for name in scores}


def _curve(name: str, is_finished: bool, runs: Sequence[Mapping[float, float]]) -> _Curve:
    """At the steps that all the runs have, or the mean would jump where one ends. Many steps are averaged."""
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    count = min(len(steps), MOST_POINTS)
    parts = [steps[len(steps) * number // count : len(steps) * (number + 1) // count] for number in range(count)]
    points = [statistic_of([statistics.fmean(run[step] for step in part) for run in runs]) for part in parts]
    spreads = [each.std for each in points if each.std is not None]
    return _Curve(name, is_finished, list(map(statistics.fmean, parts)), [each.mean for each in points], spreads)


def _draw_curve(axes: Any, curve: _Curve, key: Key, group: Group) -> None:
    style = key.line(group) if len(curve.steps) > 1 else key.marker(group)
    faint = {} if curve.is_finished else {"linewidth": 0.5, "alpha": 0.5, "markerfacecolor": "none"}
    axes.plot(curve.steps, curve.means, **style, **faint, **pages.tooltip(printable(curve.name)))
    if curve.spreads:
        low, high = ([mean + sign * spread for mean, spread in zip(curve.means, curve.spreads)] for sign in (-1, 1))
        if len(curve.steps) > 1:
            axes.fill_between(curve.steps, low, high, color=key.colour(group), alpha=0.18, linewidth=0)
        else:
            axes.vlines(curve.steps, low, high, color=key.colour(group))


def _against(groups: Sequence[Group], key: Key, setting: str, score: str) -> Chart:
    values = [group.settings[setting] for group in groups]
    is_numeric = all(map(_is_number, values))
    places, ticks = _numeric_axis(values) if is_numeric else _named_axis(values)
    # Rows at one place stand a little apart.
    are_apart = key.settings == [setting] or len(set(places)) == len(places)
    numbers = [] if are_apart else sorted(set(map(key.number, groups)))
    step = min(0.02, 0.1 / max(len(numbers), 1)) * ((max(places) - min(places)) or 1)
    shifts = {number: step * (index - (len(numbers) - 1) / 2) for index, number in enumerate(numbers)}
    points = {
        group: (place + shifts.get(key.number(group), 0), statistic_of(group.scores(score)).mean)
        for group, place in zip(groups, places)
    }
    panels = key.panels(groups, without=setting)
    with new_panels(list(panels), setting, score) as grid:
        for axes, members in zip(grid, panels.values()):
            if is_numeric:
                _join(axes, members, key, setting, points)
            for group in members:
                (place, mean), scores = points[group], group.scores(score)
                spread = statistic_of(scores).std
                if spread is not None:
                    axes.plot([place] * len(scores), scores, color=key.colour(group), **_DOT)
                    axes.plot([place, place], [mean - spread, mean + spread], color=key.colour(group), linewidth=0.8)
                axes.plot(place, mean, **key.marker(group), **_tooltip(group))
            _set_ticks(axes, ticks)
            axes.margins(x=0.12 if is_numeric else 0.5 / max(*places, 1))
        _scale(grid, [each for group in groups for each in group.scores(score)])
        if key.settings != [setting]:
            add_legend(grid[0].figure, key, groups, key.marker)
        return saved(grid[0].figure, f"{score}_against_{setting}", f"{score} against {setting}")


def _join(axes: Any, groups: Sequence[Group], key: Key, setting: str, points: Mapping[Group, Any]) -> None:
    """A line through the rows that differ only in this setting. It is grey if their colours differ."""
    alike: dict[str, list[Group]] = {}
    for group in groups:
        alike.setdefault(label({k: v for k, v in group.settings.items() if k != setting}), []).append(group)
    for members in (each for each in alike.values() if len(each) > 1):
        colour = GREY if setting in key.settings else key.colour(members[0])
        axes.plot(*zip(*sorted(points[each] for each in members)), color=colour, linewidth=0.8)


def _scale(grid: Sequence[Any], values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    if 0 < low < high / 100:  # One run that blows up must not flatten the rest.
        grid[0].set_ylim(low / 1.5, high * 1.5)  # A spread may reach below 0.
        grid[0].set_yscale("log")
        grid[0].yaxis.set_major_formatter("{x:.6g}")
    for axes in grid:
        axes.grid(axis="y", alpha=0.3, linewidth=0.5)


def _set_ticks(axes: Any, ticks: Sequence[tuple[float, str]]) -> None:
    names = [shortened(text, 28) for _, text in ticks]
    inches = axes.get_position().width * axes.figure.get_figwidth()
    is_crowded = len(ticks) * (max(map(len, names)) + 1) > 14 * inches
    turned = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks([place for place, _ in ticks], names, **turned)
    for tick, (_, text) in zip(axes.get_xticklabels(), ticks):
        tick.set(**pages.tooltip(printable(text)))


def _named_axis(values: Sequence[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's place, and the ticks."""
    places = {name: float(place) for place, name in enumerate(dict.fromkeys(map(spell, values)))}
    ticks = [(place, name) for name, place in places.items()]
    return [places[spell(value)] for value in values], ticks[:: math.ceil(len(ticks) / 24)]


def _numeric_axis(values: Sequence[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """Numbers over more than a decade are placed by their logarithm."""
    is_log = min(values) > 0 and max(values) > 10 * min(values)
    places = [math.log10(value) if is_log else value for value in values]
    ticks: list[tuple[float, str]] = []
    for place, value in sorted(zip(places, values)):
        if not ticks or place - ticks[-1][0] > (max(places) - min(places)) / (_MOST_TICKS + 1):
            ticks.append((place, f"{value:.3g}" if isinstance(value, float) else str(value)))
    return places, ticks


def _tooltip(group: Group) -> dict[str, str]:
    return pages.tooltip(printable(label(group.settings)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300
