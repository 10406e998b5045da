"""How accumulated gradients are reduced."""

from __future__ import annotations

import enum


class GradientAccumulationReductionMethod(enum.Enum):
    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2

    @classmethod
    def parse(cls, value: GradientAccumulationReductionMethod | str) -> GradientAccumulationReductionMethod:
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"The reduction method must be sum, mean or running_mean, not {value!r}.")
