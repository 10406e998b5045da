"""The picture that suits an evaluation: a confusion matrix, precision against recall, or predicted against true."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_core import pages

from .confusion import class_results, draw_confusion, short_name

_SIDE = 3.6  # Of the axes, in inches.
_DPI = 160
_NAMED_OF_MANY = 5


class Picture(NamedTuple):
    name: str  # For its file.
    caption: str
    png: bytes


def draw_scores(scores: Mapping[str, Any], classes: Sequence[str] = (), split: str = "val") -> Picture | None:
    """`scores` is what `Trainer.evaluate` gives. In place of `labels` and `predictions`, it may have their
    `class_results` as `classes`. A task with only means over samples has no picture.
    """
    results = scores.get("classes")
    if scores.get("labels") is not None:
        results = class_results(classes, scores["labels"], scores["predictions"])
    if results:
        title = _title(scores, split, accuracy="Accuracy {:.2%}")
        return Picture("confusion.png", "Confusion matrix", draw_confusion(results, title))
    if scores.get("precision_recall"):
        title = _title(scores, split, mean_average_precision="Mean average precision {:.4f}")
        png = _draw_precision_recall(scores["precision_recall"], title)
        return Picture("precision_recall.png", "Precision against recall", png)
    if scores.get("points"):
        title = _title(scores, split, rmse="RMSE {:.6g}", r2="R² {:.4f}")
        png = _draw_points(scores["points"], title, scores[f"{split}_samples"])
        return Picture("predicted_against_true.png", "Predicted against true", png)
    return None


def _title(scores: Mapping[str, Any], split: str, **templates: str) -> str:
    values = {template: scores.get(f"{split}_{name}") for name, template in templates.items()}
    known = [template.format(x) for template, x in values.items() if x is not None and math.isfinite(x)]
    return " over ".join(filter(None, [" and ".join(known), f"{scores[f'{split}_samples']:,} samples"]))


def _draw_precision_recall(curves: Sequence[Mapping[str, Any]], title: str) -> bytes:
    """Of more labels than colours, the worst few are named and the others are grey."""
    from matplotlib.cbook import pts_to_poststep
    from matplotlib.collections import LineCollection

    ranked = sorted(range(len(curves)), key=lambda number: -curves[number]["average_precision"])
    named = ranked if len(curves) <= len(pages.COLOURS) else ranked[-_NAMED_OF_MANY:]
    # In steps, since the average precision is the area under those.
    steps = [pts_to_poststep(each["recall"], each["precision"]) for each in curves]
    with pages.new_figure(_SIDE, _SIDE) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
        lines, names = [], []
        if len(named) < len(curves):
            others = [steps[number].T for number in ranked[: -len(named)]]
            lines.append(axes.add_collection(LineCollection(others, colors="0.75", linewidths=0.6)))
            names.append(f"the {len(others):,} better labels")
        for colour, number in zip(pages.COLOURS, named):
            lines += axes.plot(*steps[number], color=colour)
            names.append(f"{short_name(number, curves[number]['class'])} ({curves[number]['average_precision']:.3f})")
        # Older matplotlib leaves out an entry that starts with an underscore.
        legend = axes.legend(lines, [f" {name}" for name in names], loc="upper left", bbox_to_anchor=(1.02, 1))
        legend.set(title="label (average precision)", frame_on=False, alignment="left")
        axes.set_title(title, size="medium", loc="left")
        axes.grid(alpha=0.3)
        return pages.as_file(figure, "png", dpi=_DPI, bbox_inches="tight")


def _draw_points(points: Mapping[str, Sequence[float]], title: str, samples: int) -> bytes:
    true, predicted = (np.array(points[name], np.float64) for name in ("true", "predicted"))
    shown = int((np.isfinite(true) & np.isfinite(predicted)).sum())
    with pages.new_figure(_SIDE, _SIDE) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlabel="true", ylabel="predicted")
        axes.plot(true, predicted, "o", color=pages.COLOURS[0], ms=4, mew=0, alpha=min(0.8, 12 / (shown + 1) ** 0.5))
        # One range for both axes, so that right answers lie on the diagonal.
        limits = (*axes.get_xlim(), *axes.get_ylim())
        limits = (min(limits), max(limits))
        axes.plot(limits, limits, "--", color="0.3", linewidth=0.8)
        axes.set(xlim=limits, ylim=limits)
        axes.locator_params(nbins=5)
        axes.set_title(title + (f"\n({shown:,} are shown)" if shown < samples else ""), size="medium")
        axes.grid(alpha=0.3)
        return pages.as_file(figure, "png", dpi=_DPI, bbox_inches="tight")
