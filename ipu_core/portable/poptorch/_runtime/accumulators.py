"""Summing the gradients of one update's micro batches and replicas."""

from __future__ import annotations

import torch
from torch import Tensor

from ..enums import ReductionType
from ..options import Options
from .arithmetic import Arithmetic


def _is_mean(options: Options) -> bool:
    return options.Training.accumulation_and_replication_reduction_type is ReductionType.Mean


class FloatAccumulator:
    """One sum for all replicas. In float32, a running mean would only reorder it."""

    def __init__(self, total: Tensor, views: list[Tensor], options: Options) -> None:
        self._total = total
        self._views = views
        count = options.Training.gradient_accumulation * options.replication_factor
        self._divisor = count if _is_mean(options) else 1

    def add(self, gradients: list[Tensor], steps_done: int, first: int, number: int) -> None:
        """Take `number` micro batches' gradients. Those of several have a new first dimension."""
        if first == 0:
            self._total.zero_()
        torch._foreach_add_(self._views, [each.sum(0) for each in gradients] if number > 1 else gradients)

    def finish(self) -> None:
        if self._divisor != 1:
            self._total.div_(self._divisor)


class HalfAccumulator:
    """Each replica rounds its own accumulator after every micro batch. A mean is a running one."""

    def __init__(self, total: Tensor, options: Options, arithmetic: Arithmetic, site: int) -> None:
        self._total = total
        self._replicas = total.new_zeros(options.replication_factor, len(total))
        self._mean = _is_mean(options)
        self._arithmetic = arithmetic
        self._site = site

    def add(self, gradients: list[Tensor], steps_done: int, first: int, number: int) -> None:
        if first == 0:
            self._replicas.zero_()
        rows = torch.cat([each.reshape(number, -1) for each in gradients], dim=1)
        for position, row in enumerate(rows, first):
            before, replica = divmod(position, len(self._replicas))
            accumulator = self._replicas[replica]
            if self._mean:
                accumulator.mul_(before / (before + 1)).add_(row, alpha=1 / (before + 1))
            else:
                accumulator.add_(row)
            self._arithmetic.begin_micro_batches(steps_done, position, 1)
            self._arithmetic.store(accumulator, self._site)

    def finish(self) -> None:
        (torch.mean if self._mean else torch.sum)(self._replicas, dim=0, out=self._total)
        self._arithmetic.store(self._total, self._site)
