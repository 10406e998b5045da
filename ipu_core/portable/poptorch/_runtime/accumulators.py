"""Summing the gradients of one update's micro batches and replicas.

After `sum_replicas` the total is this process's. It is summed over the processes before `finish`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ipu_core.formats import Format

from ..enums import ReductionType
from ..options import Options
from .arithmetic import Arithmetic
from .replicas import all_replicas
from .rules import Bucket


def _is_mean(options: Options) -> bool:
    return options.Training.accumulation_and_replication_reduction_type is ReductionType.Mean


class FloatAccumulator:
    """One sum for all replicas. In float32, a running mean would only reorder it."""

    def __init__(self, bucket: Bucket, views: list[Tensor], options: Options) -> None:
        self._bucket = bucket
        self._views = views
        count = options.Training.gradient_accumulation * all_replicas(options)
        self._divisor = count if _is_mean(options) else 1

    def clear(self) -> None:
        if not self._bucket.is_cleared:
            self._bucket.gradient.zero_()
        self._bucket.is_cleared = False

    def add(self, gradients: list[Any], steps_done: int, positions: range) -> None:
        """Take some micro batches' gradients. Those of several have a new first dimension. None was added already."""
        sums = [total for total, each in zip(self._views, gradients) if each is not None]
        if sums:
            added = [each.sum(0) if len(positions) > 1 else each for each in gradients if each is not None]
            torch._foreach_add_(sums, added)

    def sum_replicas(self) -> None:
        """They share one sum already."""

    def finish(self) -> None:
        self._bucket.divide_gradient(self._divisor)


class HalfAccumulator:
    """Each replica rounds its own accumulator after every micro batch. A mean is a running one."""

    def __init__(self, total: Tensor, options: Options, arithmetic: Arithmetic, site: int, format: Format) -> None:
        self._total = total
        self._replicas = total.new_zeros(options.replication_factor, len(total))
        self._mean = _is_mean(options)
        self._all_replicas = all_replicas(options)
        self._arithmetic = arithmetic
        self._site = site
        self._format = format

    def clear(self) -> None:
        self._replicas.zero_()

    def add(self, gradients: list[Tensor], steps_done: int, positions: range) -> None:
        rows = torch.cat([each.reshape(len(positions), -1) for each in gradients], dim=1)
        for position, row in zip(positions, rows):
            before, replica = divmod(position, len(self._replicas))
            accumulator = self._replicas[replica]
            if self._mean:
                accumulator.mul_(before / (before + 1)).add_(row, alpha=1 / (before + 1))
            else:
                accumulator.add_(row)
            self._arithmetic.begin_micro_batches(steps_done, [position])
            self._arithmetic.store(accumulator, self._site, self._format)

    def sum_replicas(self) -> None:
        torch.sum(self._replicas, dim=0, out=self._total)

    def finish(self) -> None:
        if self._mean:
            self._total.div_(self._all_replicas)
        self._arithmetic.store(self._total, self._site, self._format)
