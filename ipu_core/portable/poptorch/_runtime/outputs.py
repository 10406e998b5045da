"""Gathering the outputs of a call's micro batches, as the output mode says."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .._compiler.graphs import held_dtype
from ..enums import OutputMode
from ..options import Options
from ..poptorch_core import Error
from .arithmetic import Arithmetic

_HOST_DTYPES = {torch.int64: torch.int32, torch.float64: torch.float32}


class OutputPlan:
    """Micro batches are numbered in input order: the replica varies fastest, then accumulation."""

    def __init__(self, options: Options, training: bool, mode: OutputMode | None = None, period: int = 1) -> None:
        if mode is None:
            mode, period = options.output_mode, options.output_return_period
        if mode is OutputMode.Default:
            mode = OutputMode.Final if training else OutputMode.All
        self.mode = mode
        self._replicas = options.replication_factor
        self._per_iteration = options.Training.gradient_accumulation * self._replicas
        self._period = period if mode is OutputMode.EveryN else 1
        self._micro_batches = options.device_iterations * self._per_iteration
        if options.device_iterations % self._period:
            raise Error(
                f"OutputMode.EveryN needs a period that divides deviceIterations, but {self._period} does not "
                f"divide {options.device_iterations}."
            )
        per_replica = mode in (OutputMode.Final, OutputMode.Sum)
        self.slots = self._replicas if per_replica else self._micro_batches // self._period

    def slot(self, micro_batch: int) -> int | None:
        """Where a micro batch's outputs go, if anywhere."""
        if self.mode is OutputMode.Sum:
            return micro_batch % self._replicas
        if self.mode is OutputMode.Final:
            slot = micro_batch - (self._micro_batches - self._replicas)
            return slot if slot >= 0 else None
        iteration, within = divmod(micro_batch, self._per_iteration)
        if (iteration + 1) % self._period:
            return None
        return iteration // self._period * self._per_iteration + within


class Outputs:
    def __init__(self, plan: OutputPlan, like: Sequence[Tensor], arithmetic: Arithmetic, device: torch.device) -> None:
        self._plan = plan
        self._arithmetic = arithmetic
        self._dtypes = [_HOST_DTYPES.get(each.dtype, each.dtype) for each in like]
        self.buffers = [
            torch.zeros(plan.slots, *each.shape, dtype=held_dtype(each.dtype), device=device) for each in like
        ]

    def add(self, values: Sequence[Tensor], numbers: range) -> None:
        """Take the outputs of some micro batches. Those of several have a new first dimension."""
        for buffer, value in zip(self.buffers, values):
            if self._plan.mode is OutputMode.All:
                buffer[numbers.start : numbers.stop : numbers.step] = value
                continue
            for micro_batch, each in zip(numbers, value if len(numbers) > 1 else [value]):
                slot = self._plan.slot(micro_batch)
                if slot is not None:
                    buffer[slot] += each

    def on_host(self) -> list[Tensor]:
        for buffer, dtype in zip(self.buffers, self._dtypes):
            if dtype == torch.float16 and self._plan.mode is OutputMode.Sum:
                # A cast would overflow to infinity.
                self._arithmetic.round(buffer, site=0, is_gradient=False, nearest=True, name="OutputMode.Sum")
        return [_concatenated(buffer).to("cpu", dtype) for buffer, dtype in zip(self.buffers, self._dtypes)]


def _concatenated(buffer: Tensor) -> Tensor:
    if buffer.dim() > 1:
        return buffer.flatten(0, 1)
    return buffer if len(buffer) > 1 else buffer[0]
