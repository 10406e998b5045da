"""The enumerations of PopART that PopTorch scripts pass to `Options._Popart.set`."""

import enum


class AccumulateOuterFragmentSchedule(enum.IntEnum):
    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class RecomputationType(enum.IntEnum):
    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    Pipeline = 3
    RecomputeAll = 4


class SubgraphCopyingStrategy(enum.IntEnum):
    OnEnterAndExit = 0
    JustInTime = 1


class SyntheticDataMode(enum.IntEnum):
    Off = 0
    Zeros = 1
    RandomNormal = 2
    RandomUniform = 3


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"popart.{name} needs Graphcore's SDK. ipu-core has only the enumerations that PopTorch takes."
    )
