"""Timing a survey's operations on this host's CPU, apart from the model and from the run's random numbers."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..poptorch._compiler.graphs import held_dtype
from .survey import Operation, Survey

_RUNS = 3


def host_seconds(survey: Survey) -> tuple[list[float], list[str]]:
    """The best time of each operation, and the names of those that cannot run by themselves."""
    timed: dict[str, float] = {}
    seconds, untimed = [], set()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for operation in survey.operations:
            key = f"{operation.function}{tree_map(_described, operation.arguments)}" if operation.flops else ""
            if key and key not in timed:
                try:
                    timed[key] = _time(operation)
                except (RuntimeError, IndexError):  # Such as a custom op, which could have any side effect.
                    timed[key] = 0.0
                    untimed.add(str(operation.function) if operation.function.namespace == "aten" else "custom ops")
            seconds.append(timed.get(key, 0.0))
    return seconds, sorted(untimed)


def _time(operation: Operation) -> float:
    args, kwargs = tree_map(_real, operation.arguments)
    times = []
    for _ in range(_RUNS):
        started = time.perf_counter()
        operation.function(*args, **kwargs)
        times.append(time.perf_counter() - started)
    return min(times)


def _described(value: Any) -> Any:
    return f"{value.shape}{value.stride()}{value.dtype}" if isinstance(value, Tensor) else value


def _real(value: Any) -> Any:
    """Half values are held in float32, as in emulation. Integers are 0, which is always an index."""
    if isinstance(value, Tensor):
        made = torch.empty_strided(value.shape, value.stride(), dtype=held_dtype(value.dtype))
        return made.fill_(0.5 if made.is_floating_point() else 0)
    if isinstance(value, torch.Generator):
        return None
    return held_dtype(value) if isinstance(value, torch.dtype) else value
