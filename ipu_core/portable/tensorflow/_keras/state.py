"""What a Keras model has been told about IPUs."""

from __future__ import annotations

import contextvars
import dataclasses
from typing import Any

from ..ipu.gradient_accumulation import GradientAccumulationReductionMethod as Reduction

# The `IPUStrategy` whose scope we are in, if it extends Keras.
current_strategy: contextvars.ContextVar[Any] = contextvars.ContextVar("strategy", default=None)


@dataclasses.dataclass
class Accumulation:
    count: int | None = None
    reduction: Reduction = Reduction.SUM
    dtype: Any = None


@dataclasses.dataclass
class State:
    strategy: Any = None
    accumulation: Accumulation = dataclasses.field(default_factory=Accumulation)
    pipelining: Accumulation = dataclasses.field(default_factory=Accumulation)
    device_mapping: list[int] | None = None
    schedule: Any = None
    accumulate_outfeed: bool = False
    assignment: list[Any] | None = None  # None leaves the stages to the `PipelineStage` scopes.
    asynchronous_callbacks: bool = False


def state_of(model: Any) -> State:
    """Kept where Keras does not track it."""
    return vars(model).setdefault("_ipu_state", State())


def strategy_of(model: Any) -> Any:
    return state_of(model).strategy or current_strategy.get()
