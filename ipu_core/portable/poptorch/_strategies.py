"""Execution strategies: how blocks become stages, and stages land on IPUs."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from .enums import AutoStage, Liveness
from .poptorch_core import Error


class Location(NamedTuple):
    stage: int
    ipu: int


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        if not all(isinstance(block_id, str) for block_id in block_ids):
            raise AssertionError(f"Block ids must be strings, but got {block_ids!r}")
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Stage:
        self._ipu = ipu
        return self


StageLike = Union[Stage, str, Sequence[str]]


def _as_stage(stage: StageLike) -> Stage:
    if isinstance(stage, Stage):
        return stage
    return Stage(stage) if isinstance(stage, str) else Stage(*stage)


class Phase:
    """Stages that run at the same time in phased execution."""

    def __init__(self, *stages: StageLike) -> None:
        self.stages = [_as_stage(stage) for stage in stages]
        self._only_block_ids = all(isinstance(stage, str) for stage in stages)

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Phase:
        if self._only_block_ids and len(ipus) == 1:  # Bare ids may be meant as the blocks of one stage.
            ipus *= len(self.stages)
        if len(ipus) != len(self.stages):
            raise AssertionError(f"This phase has {len(self.stages)} stages, but got {len(ipus)} IPUs")
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)
        return self


class ExecutionStrategy:
    """Stages that are listed, or else made from the blocks as they run."""

    def __init__(self, stages: Sequence[Stage], auto_stage: AutoStage | None = None) -> None:
        self._stages = list(stages)
        self._auto_stage = auto_stage
        self._stage_numbers: dict[str, int] = {}
        for number, stage in enumerate(stages):
            for block_id in stage.blocks:
                if block_id in self._stage_numbers:
                    raise AssertionError(f"Block {block_id!r} is listed twice in the execution strategy")
                self._stage_numbers[block_id] = number

    def stage(self, block_id: str) -> Stage:
        if block_id not in self._stage_numbers:
            raise AssertionError(
                f"Block {block_id!r} is not in the execution strategy, which lists {list(self._stage_numbers)}"
            )
        return self._stages[self._stage_numbers[block_id]]

    def _locate(self, block_id: str, ipu_id: int | None, blocks_before: int) -> Location:
        if self._auto_stage is AutoStage.SameAsIpu:
            if ipu_id is None:
                raise AssertionError(f"Block {block_id!r} needs an ipu_id under AutoStage.SameAsIpu")
            return Location(ipu_id, ipu_id)
        if self._auto_stage is AutoStage.AutoIncrement:
            number, choices = blocks_before + 1, [ipu_id]
        else:
            choices = [self.stage(block_id)._ipu, ipu_id]
            number = self._stage_numbers[block_id]
        return Location(number, next((ipu for ipu in choices if ipu is not None), number))


class _StagedExecution(ExecutionStrategy):
    def __init__(self, *args: StageLike | AutoStage) -> None:
        stages = [_as_stage(arg) for arg in args if not isinstance(arg, AutoStage)]
        automatic = [arg for arg in args if isinstance(arg, AutoStage)]
        if automatic and len(args) > 1:
            raise AssertionError("Give either one AutoStage or a list of stages, not both")
        super().__init__(stages, None if stages else next(iter(automatic), AutoStage.SameAsIpu))


class PipelinedExecution(_StagedExecution):
    """Stages work on different micro batches at once, so there must be enough to fill them."""


class ShardedExecution(_StagedExecution):
    """Stages run one after another."""


class _PhasedExecution(ExecutionStrategy):
    def __init__(self, *phases: Phase | StageLike) -> None:
        self._phases = [self._as_phase(phase) for phase in phases]
        super().__init__([stage for phase in self._phases for stage in phase.stages])
        self.hardware: dict[str, object] = {}  # Settings that cannot change a result.

    @staticmethod
    def _as_phase(phase: Phase | StageLike) -> Phase:
        if isinstance(phase, Phase):
            return phase
        return Phase(phase) if isinstance(phase, (str, Stage)) else Phase(*phase)

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> _PhasedExecution:
        self.hardware["separate_backward_phase"] = use
        return self


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another, with their tensors off chip in between."""

    def setTensorsLiveness(self, liveness: Liveness) -> SerialPhasedExecution:
        if not isinstance(liveness, Liveness):
            raise AssertionError(f"The liveness must be a poptorch.Liveness, but got {liveness!r}")
        self.hardware["tensors_liveness"] = liveness
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Even and odd phases alternate between even and odd IPUs."""

    def _locate(self, block_id: str, ipu_id: int | None, blocks_before: int) -> Location:
        location = super()._locate(block_id, ipu_id, blocks_before)
        stage = self.stage(block_id)
        number = next(index for index, phase in enumerate(self._phases) if stage in phase.stages)
        if number % 2 != location.ipu % 2:
            raise Error(
                f"Block {block_id!r} is in phase {number} and on IPU {location.ipu}, but in "
                "ParallelPhasedExecution both must be even or both odd."
            )
        return location
