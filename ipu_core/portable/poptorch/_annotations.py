"""Hints to the IPU's compiler. They check their arguments, and change no result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _recording
from ._logging import logger
from .enums import MultiConvPlanType, OverlapMode
from .poptorch_core import Error


def nop(tensor: Tensor) -> Tensor:
    return tensor


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"set_available_memory takes a tensor, but got a {type(tensor).__name__}.")
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    OverlapMode(mode)
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    OverlapMode(mode)
    return output_tensors


class _Scope:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class NameScope(_Scope):
    """Names operations in the IPU's profile."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise AssertionError(f"A NameScope's name must be a string, but got {name!r}")
        self.name = name


class Attribute(_Scope):
    """Gives operations attributes that PopART's patterns and transforms can read."""

    def __init__(self, **kwargs: Any) -> None:
        self.attributes = kwargs


class MultiConv:
    """Lets the IPU plan several convolutions together. Its settings are recorded in `hardware`."""

    def __init__(self) -> None:
        self.hardware: dict[str, Any] = {}

    def availableMemoryProportions(self, value: float | list[float]) -> MultiConv:
        return self._record("available_memory_proportions", value, (float, int), for_each=True)

    def partialsTypes(self, value: torch.dtype | list[torch.dtype]) -> MultiConv:
        if not set(value if isinstance(value, (list, tuple)) else [value]) <= {torch.half, torch.float}:
            raise ValueError(f"Partials must be torch.float or torch.half, not {value!r}")
        logger.warning("MultiConv.partialsTypes has no effect here. Use Options.Precision.setPartialsType().")
        return self._record("partials_types", value, torch.dtype, for_each=True)

    def enableConvDithering(self, value: bool | list[bool]) -> MultiConv:
        return self._record("dithering", value, bool, for_each=True)

    def planType(self, value: MultiConvPlanType) -> MultiConv:
        return self._record("plan_type", value, MultiConvPlanType)

    def perConvReservedTiles(self, value: int) -> MultiConv:
        return self._record("reserved_tiles", value, int)

    def cycleBackOff(self, value: float) -> MultiConv:
        return self._record("cycle_back_off", value, (float, int))

    def __enter__(self) -> None:
        recording = _recording.current()
        if recording:
            if recording.in_multi_conv:
                raise Error("Nested poptorch.MultiConv is not supported.")
            recording.in_multi_conv = True

    def __exit__(self, *exception: object) -> None:
        recording = _recording.current()
        if recording:
            recording.in_multi_conv = False

    def _record(self, name: str, value: Any, kind: Any, for_each: bool = False) -> MultiConv:
        values = value if for_each and isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(each, kind) for each in values):
            raise AssertionError(f"MultiConv's {name} cannot be {value!r}")
        self.hardware[name] = value
        return self
