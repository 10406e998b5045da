"""Accuracy for each class, and the picture of the confusion matrix."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_core import pages
from ipu_core.config.printing import printable

_MOST_WITH_COUNTS = 25
_MOST_WITH_NAMES = 120
_MOST_CELLS = 1000  # Along a side. Beyond it, neighbouring classes share a cell.
_LONGEST_NAME = 24


def class_results(classes: Sequence[str], labels: np.ndarray, predictions: np.ndarray) -> list[dict[str, Any]]:
    """`predicted` is the class's row of the confusion matrix, without its zeros. Unnamed classes get numbers."""
    names = list(classes) or [str(number) for number in range(max(labels.max(), predictions.max()) + 1)]
    rows: list[collections.Counter[str]] = [collections.Counter() for _ in names]
    for label, prediction in zip(labels.tolist(), predictions.tolist()):
        rows[label][names[prediction]] += 1
    return [
        {
            "class": name,
            "samples": sum(row.values()),
            "accuracy": row[name] / sum(row.values()) if row else None,
            "predicted": dict(row.most_common()),
        }
        for name, row in zip(names, rows)
    ]


def draw_confusion(results: Sequence[Mapping[str, Any]], title: str) -> bytes:
    """A PNG of `class_results`, coloured by the share of each true class."""
    from matplotlib.colors import PowerNorm  # Slow to import.

    total, counts = len(results), _counts(results)
    shares = np.ma.masked_equal(counts, 0) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(max(0.5 * total, 3.0), 12.0)
    with pages.new_figure(side, side, {"axes.spines.top": True, "axes.spines.right": True}) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        # The square root keeps rare mistakes visible.
        edges = (-0.5, total - 0.5, total - 0.5, -0.5)
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest", extent=edges)
        figure.colorbar(image, axes.inset_axes((1 + 0.15 / side, 0, 0.18 / side, 1)), label="share of the true class")
        axes.set(xlabel="predicted class", ylabel="true class", title=title)
        rim = 0.5 + total * 0.003  # Else the frame hides the outermost of many classes.
        axes.set(xlim=(-rim, total - 1 + rim), ylim=(total - 1 + rim, -rim))
        if total <= _MOST_WITH_NAMES:
            names = [short_name(number, each["class"]) for number, each in enumerate(results)]
            size = min(10.0, 58 * side / total)
            axes.set_xticks(range(total), names, fontsize=size, rotation=90 if max(map(len, names)) > 2 else 0)
            axes.set_yticks(range(total), names, fontsize=size)
        if total <= _MOST_WITH_COUNTS:
            size = min(10.0, 45 / len(str(counts.max())))
            for row, column in zip(*counts.nonzero()):
                colour = "white" if shares[row, column] > 0.35 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=size)
        return pages.as_file(figure, "png", dpi=120, bbox_inches="tight")


def _counts(results: Sequence[Mapping[str, Any]]) -> np.ndarray:
    side = min(len(results), _MOST_CELLS)
    cells = {each["class"]: number * side // len(results) for number, each in enumerate(results)}
    counts = np.zeros((side, side), np.int64)
    for each in results:
        for name, count in each["predicted"].items():
            counts[cells[each["class"]], cells[name]] += count
    return counts


def short_name(number: int, name: str) -> str:
    """A name that the font cannot show would be a row of boxes, so its number stands in for it."""
    name, half = printable(name), _LONGEST_NAME // 2
    if not pages.font_has(name):
        return f"#{number}"
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
