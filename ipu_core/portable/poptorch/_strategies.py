"""Execution strategies: how blocks become stages, and stages land on IPUs."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Sequence, Union

from .. import strict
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
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> Stage:
        if not isinstance(ipu, int):
            strict.breach("IPU of a stage", AssertionError(f"A stage's IPU must be an int, but got {ipu!r}"))
        self._ipu = ipu
        return self


StageLike = Union[Stage, str, Sequence[str]]


def _as_stage(stage: StageLike) -> Stage:
    if isinstance(stage, Stage):
        return stage
    return Stage(stage) if isinstance(stage, str) else Stage(*stage)


class Phase:
    """Stages that run at the same time in phased execution. Bare ids are the blocks of one stage."""

    def __init__(self, *arg: StageLike) -> None:
        self._only_block_ids = bool(arg) and all(isinstance(each, str) for each in arg)
        if not self._only_block_ids and not all(isinstance(each, Stage) for each in arg):
            strict.breach("mixed phase", AssertionError(f"A Phase takes only block IDs or only Stages, not {arg!r}"))
        self.stages = [_as_stage(each) for each in ([arg] if self._only_block_ids else arg)]  # type: ignore[arg-type]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Phase:
        if len(ipus) != len(self.stages):
            error = AssertionError(f"This phase contains {len(self.stages)} stages, but got {len(ipus)} IPUs")
            blocks = [block for stage in self.stages for block in stage.blocks]
            if not self._only_block_ids or len(ipus) != len(blocks):
                raise error
            strict.breach("IPUs for the blocks of a phase", error)
            self.stages = [Stage(block) for block in blocks]
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)
        return self


class ExecutionStrategy:
    """Stages that are listed, or else made from the blocks as they run."""

    _mode = ""
    _auto_stage: AutoStage | None = None
    _stages: list[Stage]

    def __init__(self) -> None:
        blocks = [block for stage in self._stages for block in stage.blocks]
        twice = [block for block, count in Counter(blocks).items() if count > 1]
        if twice:
            raise AssertionError(f"Block {twice[0]!r} is listed twice: it cannot be in more than one stage")

    @property
    def _is_pipeline(self) -> bool:
        return self._mode == "Pipelined"

    def stage(self, block_id: str) -> Stage:
        for stage in self._stages:
            if block_id in stage.blocks:
                return stage
        listed = [block for stage in self._stages for block in stage.blocks]
        raise AssertionError(f"Unknown block: {block_id!r} is not in the execution strategy, which lists {listed}")

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": ("Pipelined", "Sharded", "Phased").index(self._mode)}

    def _locate(self, block_id: str, ipu_id: int | None, blocks_before: int) -> Location:
        if self._auto_stage is AutoStage.SameAsIpu:
            if ipu_id is None:
                raise AssertionError(f"Block {block_id!r} needs an ipu_id under poptorch.AutoStage.SameAsIpu")
            return Location(ipu_id, ipu_id)
        if self._auto_stage is AutoStage.AutoIncrement:
            number, choices = blocks_before + 1, [ipu_id]
        else:
            stage = self.stage(block_id)
            number, choices = self._stages.index(stage), [stage._ipu, ipu_id]
        return Location(number, next((ipu for ipu in choices if ipu is not None), number))


class PipelinedExecution(ExecutionStrategy):
    """Stages work on different micro batches at once, so there must be enough to fill them."""

    _mode = "Pipelined"

    def __init__(self, *args: StageLike | AutoStage) -> None:
        self._stages = [_as_stage(arg) for arg in args if not isinstance(arg, AutoStage)]
        automatic = [arg for arg in args if isinstance(arg, AutoStage)]
        if automatic and len(args) > 1:
            raise AssertionError("Give either one AutoStage or a list of stages, not both")
        self._auto_stage = None if self._stages else next(iter(automatic), AutoStage.SameAsIpu)
        super().__init__()


class ShardedExecution(PipelinedExecution):
    """Stages run one after another."""

    _mode = "Sharded"


class _PhasedExecution(ExecutionStrategy):
    _mode = "Phased"

    def __init__(self, *phases: Phase | StageLike) -> None:
        if not phases:
            strict.breach("no phases", AssertionError("There is no AutoStage for phased execution: list the phases"))
        self._phases = [self._as_phase(phase) for phase in phases]
        self._separate_backward_phase = False
        self._tensors_liveness = Liveness.AlwaysLive
        super().__init__()

    @property
    def _stages(self) -> list[Stage]:  # type: ignore[override]
        return [stage for phase in self._phases for stage in phase.stages]

    @staticmethod
    def _as_phase(phase: Phase | StageLike) -> Phase:
        if isinstance(phase, Phase):
            return phase
        return Phase(phase) if isinstance(phase, (str, Stage)) else Phase(*phase)

    def phase(self, phase: int) -> Phase:
        if phase < 0:
            strict.breach("negative phase", AssertionError(f"Phases are numbered from 0, so there is no {phase}"))
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> _PhasedExecution:
        self._separate_backward_phase = use
        return self

    def backendOptions(self) -> dict[str, Any]:
        return {
            **super().backendOptions(),
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": self._tensors_liveness.value,
            "serial_phases_execution": isinstance(self, SerialPhasedExecution),
        }


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another, with their tensors off chip in between."""

    def setTensorsLiveness(self, liveness: Liveness) -> SerialPhasedExecution:
        if not isinstance(liveness, Liveness):
            raise AssertionError(f"The liveness must be a poptorch.Liveness, but got {liveness!r}")
        self._tensors_liveness = liveness
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Even and odd phases alternate between even and odd IPUs."""

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> ParallelPhasedExecution:
        self._tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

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
