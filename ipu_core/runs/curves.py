"""The picture of a run's learning curves."""

from __future__ import annotations

import io
from typing import Any, Mapping, Sequence

import numpy as np

_MOST_POINTS = 200
_MOST_PANELS = 6


def draw_curves(metrics: Sequence[Mapping[str, Any]]) -> bytes:
    """The loss and the task's other metrics against the step, as a PNG."""
    from matplotlib.figure import Figure  # Slow to import, so left until a run has ended.

    names = (name.partition("_") for line in metrics for name in line)
    quantities = list(dict.fromkeys(["loss", *(rest for split, _, rest in names if split in ("train", "val"))]))
    del quantities[_MOST_PANELS:]
    figure = Figure(figsize=(4.5 * len(quantities), 3.5))
    figure.subplots_adjust(left=0.16 / len(quantities), right=0.98, bottom=0.14, top=0.96)
    for axes, quantity in zip(figure.subplots(1, len(quantities), squeeze=False)[0], quantities):
        for split, label, style in (("train", "training", "-"), ("val", "validation", "o-")):
            name = f"{split}_{quantity}"
            points = np.array([(line["step"], line[name]) for line in metrics if line.get(name) is not None])
            if len(points):
                # Single steps are noisy, so a long run's neighbours are averaged.
                size = -(-len(points) // _MOST_POINTS)
                parts = np.split(points, range(size, len(points), size))
                steps, values = np.array([part.mean(axis=0) for part in parts]).T
                axes.plot(steps, values, style if len(steps) > 1 else "o", label=label, markersize=4)
                axes.legend(frameon=False)
        axes.set(xlabel="step", ylabel=quantity)
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
