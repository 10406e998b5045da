"""Small SVG charts. They are drawn here so that a page needs no script, and a report no plotting library."""

from __future__ import annotations

import html
import math
from typing import Callable, NamedTuple, Sequence, Tuple

from ipu_core.sweeps.text import printable

Point = Tuple[float, float]

_WIDTH, _HEIGHT = 440, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 420, 14, 232
_INSET = 12
_LABEL_CHARACTERS = 56  # That fit side by side under a chart.


class Series(NamedTuple):
    name: str
    colour: str
    line: Sequence[Point]
    dots: Sequence[Point]


def escaped(text: str) -> str:
    return html.escape(printable(text))


def chart(series: Sequence[Series], x_name: str, y_name: str, x_ticks: Sequence[tuple[float, str]] = ()) -> str:
    """Nothing, if there is no point to draw."""
    points = [point for each in series for point in (*each.line, *each.dots)]
    if not points:
        return ""
    xs, ys = [x for x, _ in (*points, *x_ticks)], [y for _, y in points]
    is_log = min(ys) > 0 and max(ys) > 100 * min(ys)  # One run that blows up must not flatten the rest.
    lift = math.log10 if is_log else float
    across = _scale(xs, _LEFT + 2 * _INSET, _RIGHT - 2 * _INSET)
    up = _scale(list(map(lift, ys)), _BOTTOM - _INSET, _TOP + _INSET)
    parts = []
    for value in _ticks(lift(min(ys)), lift(max(ys)), whole=is_log):
        text = f"1e{value:.0f}" if is_log else f"{value:.6g}"
        parts.append(f'<path class="grid" d="M{_LEFT} {up(value):.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up(value) + 4:.1f}" text-anchor="end">{text}</text>')
    ticks = x_ticks or [(value, f"{value:,.10g}") for value in _ticks(min(xs), max(xs), whole=x_name == "step")]
    room = max(5, _LABEL_CHARACTERS // max(1, len(ticks)))
    for value, text in ticks:
        short = escaped(text if len(text) <= room or not x_ticks else f"…{text[1 - room :]}")
        place = f'x="{across(value):.1f}" y="{_BOTTOM + 17}"'
        parts.append(f'<text {place} text-anchor="middle">{short}<title>{escaped(text)}</title></text>')
    for each in series:
        line = " ".join(f"{across(x):.1f},{up(lift(y)):.1f}" for x, y in each.line)
        dots = "".join(f'<circle cx="{across(x):.1f}" cy="{up(lift(y)):.1f}" r="3"/>' for x, y in each.dots)
        title = f"<title>{escaped(each.name)}</title>"
        parts.append(f'<g class="series" color="{each.colour}">{title}<polyline points="{line}"/>{dots}</g>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escaped(f"{y_name} against {x_name}")}">'
        f'<path class="axis" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>{"".join(parts)}'
        f'<text class="name" x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}">{escaped(x_name)}</text>'
        f'<text class="name" transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)">{escaped(y_name)}</text>'
        "</svg>"
    )


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, high = min(values), max(values)
    return lambda value: start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    if not 1e-300 < high - low < math.inf:
        return [low]
    rough = max((high - low) / 8, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
