"""What one call of the device has to report, in one process or over all."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ipu_core.processes.group import Group


class Call(NamedTuple):
    means: dict[str, list[float]]  # Of each metric, for each step.
    numerics: Sequence[dict[str, float]]  # For each step, if there is any float16.
    waited: float
    is_signalled: bool

    def over_all_processes(self, group: Group) -> Call:
        """In one collective. The processes have equal shares of the samples, so the mean of their means is the mean."""
        if group.size == 1:
            return self
        own = [self.waited, self.is_signalled, *(value for column in self.means.values() for value in column)]
        own += [value for step in self.numerics for value in step.values()]
        waited, signalled, *values = group.gather(torch.tensor(own, dtype=torch.float64)).mean(0).tolist()
        remaining = iter(values)
        means = {name: [next(remaining) for _ in column] for name, column in self.means.items()}
        numerics = [{name: next(remaining) for name in step} for step in self.numerics]
        return Call(means, numerics, waited, signalled > 0)


def step_means(metrics: Mapping[str, np.ndarray], steps: int) -> dict[str, list[float]]:
    """From each micro batch's value. For so few numbers, NumPy's `mean` costs several times its sum."""
    means = {}
    for name, values in metrics.items():
        totals = np.add.reduce(values.reshape(steps, -1), axis=1, dtype=np.float64).tolist()
        means[f"train_{name}"] = [total / (values.size // steps) for total in totals]
    return means
