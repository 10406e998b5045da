"""A diagnosis as a table, and as `numerics.html`."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ipu_core import pages
from ipu_core.backend import LEAST_EXPONENT, Rounding
from ipu_core.formats import OPERANDS

from .findings import WHOLE_MODEL, Diagnosis

HEADINGS = ("layer", "saturated", "flushed", "output error", "gradient error")
_ROWS_IN_A_PICTURE = 60
_LONGEST_LABEL = 40
_RANGES = {"below the least value": "#d9d9d9", "subnormal": "#fdf0d0", "above the largest": "#f6c9b0"}


def cells(layer: Mapping[str, Any]) -> list[str]:
    errors = layer["output_error"], layer["gradient_error"] if layer["has_gradient"] else None
    return [layer["name"], *map(_share, (layer["saturated"], layer["flushed"], *errors))]


def _share(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-" if value is None else "not finite"
    return "0" if not value else "<0.01%" if value < 1e-4 else f"{value:.2%}" if value < 100 else ">10,000%"


def setting(result: Mapping[str, Any]) -> str:
    return (
        f"Replayed {result['batches']} micro batches of {result['micro_batch']} from {result['weights']}, with a loss "
        f"scale of {result['loss_scale']:g}, as IPU emulation on the CPU. Errors are against float32, and the "
        f"tolerance is {result['tolerance']:.0%}."
    )


def render(diagnosis: Diagnosis) -> str:
    result = diagnosis.result
    return pages.render(
        Path(__file__).with_name("page.html"),
        result=result,
        setting=setting(result),
        headings=HEADINGS,
        rows=[(cells(layer), layer["gradient_error"] > result["tolerance"]) for layer in result["layers"]],
        command=shlex.join(result["overrides"]),
        ranges=_RANGES,
        values=list(_pictures(diagnosis, of_operands=False)),
        operands=list(_pictures(diagnosis, of_operands=True)),
    )


def _pictures(diagnosis: Diagnosis, of_operands: bool) -> Iterator[str]:
    found: dict[tuple[str, str], list[Rounding]] = defaultdict(list)
    for each in diagnosis.roundings:
        if each.is_operand == of_operands:
            found[each.module or WHOLE_MODEL, each.kind].append(each)
    kinds = [kind for kind in OPERANDS if any(key[1] == kind for key in found)]
    names = [
        each["name"] for each in diagnosis.result["layers"] if any((each["name"], kind) in found for kind in kinds)
    ]
    for start in range(0, len(names), _ROWS_IN_A_PICTURE):
        shown = names[start : start + _ROWS_IN_A_PICTURE]
        with pages.new_figure(10, 0.9 + 0.19 * len(shown), {"font.size": 8}) as figure:
            panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})[0]
            for axes, kind in zip(panels, kinds):
                _draw(axes, [found.get((name, kind), []) for name in shown])
                axes.set(title=kind, xlabel="exponent" + (", after scaling" if of_operands else ""))
            labels = [name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}" for name in shown]
            panels[0].set_yticks(range(len(shown)), labels)
            yield pages.as_svg(panels[0], "Each layer's exponents against its format's range", bbox_inches="tight")


def _draw(axes: Any, rows: Sequence[Sequence[Rounding]]) -> None:
    """A histogram for each row, over its format's range. A format with float32's range need not show its ends."""
    counts = {row: np.sum([each.exponents.numpy() for each in own], axis=0) for row, own in enumerate(rows) if own}
    formats = {row: max(rows[row], key=lambda each: each.tally.seen).format for row in counts}
    limits = {row: np.log2([each.least, each.least_normal, each.largest]) for row, each in formats.items()}
    used = [np.flatnonzero(each) + LEAST_EXPONENT for each in counts.values()]
    marks = np.concatenate([[0], *used, *(limits[row] for row in limits if formats[row].exponent_bits < 8)])
    left, right = max(marks.min(), marks.max() - 100) - 2, marks.max() + 3
    places = list(limits)
    least, normal, largest = np.clip(list(limits.values()), left, right).reshape(-1, 3).T
    for (low, high), colour in zip(((left, least), (least, normal), (largest, right)), _RANGES.values()):
        axes.barh(places, high - low, height=1, left=low, color=colour, linewidth=0)
    for row in (row for row in counts if counts[row].any()):
        first, last = np.flatnonzero(counts[row])[[0, -1]]
        shown = counts[row][first : last + 1]
        heights = np.where(shown, np.maximum(0.08, 0.85 * shown / shown.max()), 0)  # Even one overflow shows.
        edges = np.arange(first, last + 2) + LEAST_EXPONENT
        axes.stairs(row + 0.45 - heights, edges, baseline=row + 0.45, fill=True, color=pages.COLOURS[0])
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
