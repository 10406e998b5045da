"""Each IPU's memory and work, for any way of laying a surveyed model out."""

from __future__ import annotations

import bisect
import dataclasses
import math
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from . import chips
from .liveness import Liveness
from .optimizers import Storage
from .schedule import Passes, micro_batches_waiting, utilisation
from .survey import Survey, Weight

KINDS = ("weights", "buffers", "accumulators", "optimizer_state", "stash", "activations", "temporaries", "code")


@dataclasses.dataclass(frozen=True)
class Setting:
    chip: chips.Chip
    accumulation: int
    storage: Mapping[int, Storage]
    off_chip: bool = False
    shards: int = 1
    proportions: Mapping[int, float] = dataclasses.field(default_factory=dict)  # By IPU.
    schedule: str = "grouped"
    recomputes: bool = True  # Only ever in a pipeline.
    stashes_current: bool = True  # PopTorch's stash also holds the micro batch in progress. TensorFlow's does not.


class Stage(NamedTuple):
    number: int
    of: int  # How many stages there are.
    ipu: int
    parts: range
    checkpoints: frozenset[int] = frozenset()  # Segments whose inputs are kept, beside those that the model marks.


class Load(NamedTuple):
    ipu: int
    memory: dict[str, int]  # Bytes of each of `KINDS`.
    picoseconds: int  # For a micro batch, at the chip's peak rate.

    @property
    def total_bytes(self) -> int:
        return sum(self.memory.values())


class Estimate(NamedTuple):
    estimator: Estimator
    stages: list[Stage]
    ipus: list[Load]

    @property
    def chip(self) -> chips.Chip:
        return self.estimator.setting.chip

    @property
    def fullest(self) -> Load:
        return max(self.ipus, key=lambda load: load.total_bytes)

    @property
    def bottleneck(self) -> Load:
        return max(self.ipus, key=lambda load: load.picoseconds)

    @property
    def verdict(self) -> str:
        share = self.fullest.total_bytes / self.chip.capacity
        return "too_large" if share > 1 else "tight" if share > chips.TIGHT_ABOVE else "fits"

    @property
    def schedule(self) -> str:
        return self.estimator.setting.schedule if len(self.stages) > 1 else "sequential"

    @property
    def utilisation(self) -> float:
        passes = [self.estimator.passes(stage) for stage in self.stages]
        return utilisation(self.schedule, passes, self.estimator.setting.accumulation)

    def describe(self) -> str:
        fullest, chip = self.fullest, self.chip
        return (
            f"{self.verdict}: IPU {fullest.ipu} needs an estimated {fullest.total_bytes / chips.MIB:,.0f} of a "
            f"{chip.name}'s {chip.capacity // chips.MIB} MiB ({fullest.total_bytes / chip.capacity:.0%})"
        )


class Estimator:
    def __init__(self, survey: Survey, setting: Setting) -> None:
        self.survey = survey
        self.setting = setting
        self._liveness = Liveness(survey)
        self._parts = [segment.part for segment in survey.segments]
        self._marked = {number for number, segment in enumerate(survey.segments) if segment.label == "checkpoint"}
        rates = setting.chip.float_tflops, setting.chip.half_tflops
        self._work = self.by_segment([-(-each.flops // rates[each.half]) for each in survey.operations])
        self._operand_bytes = [0] * len(self._parts)
        for each in survey.operations:
            self._operand_bytes[each.segment] = max(self._operand_bytes[each.segment], each.operand_bytes)

    def estimate(self, stages: Sequence[Stage]) -> Estimate:
        ipus = sorted({stage.ipu for stage in stages})
        return Estimate(self, list(stages), [self.load([each for each in stages if each.ipu == ipu]) for ipu in ipus])

    def load(self, stages: Sequence[Stage]) -> Load:
        """Of the IPU that holds these stages."""
        setting, ipu = self.setting, stages[0].ipu
        parts = {part for stage in stages for part in stage.parts}
        weights = [each for each in self.survey.weights if not parts.isdisjoint(each.parts or (0,))]
        trained = [each for each in weights if each.trained]
        accumulators = sum(each.elements * setting.storage[each.identity].accumulator for each in trained)
        stashes, activations = zip(*map(self._stash_and_activations, stages))
        operands = max((self._operand_bytes[i] for stage in stages for i in self._segments(stage)), default=0)
        ceiling = int(setting.proportions.get(ipu, chips.MEMORY_PROPORTION) * setting.chip.capacity)
        memory = (
            sum(each.elements * each.element_bytes for each in weights if each.is_parameter),
            sum(each.elements * each.element_bytes for each in weights if not each.is_parameter),
            accumulators if setting.accumulation > 1 else 0,
            self._optimizer_state(trained),
            sum(stashes),
            max(activations),
            min(ceiling, chips.SCRATCH_PER_OPERAND_BYTE * operands),
            chips.CODE_BYTES,
        )
        return Load(ipu, dict(zip(KINDS, map(math.ceil, memory))), self.picoseconds(stages))

    def picoseconds(self, stages: Sequence[Stage]) -> int:
        return int(sum(each.forward + each.backward for each in map(self.passes, stages)))

    def by_segment(self, costs: Sequence[float]) -> list[list[float]]:
        """From a cost for each operation, the forward and the backward cost of all before each segment."""
        totals = np.zeros((2, len(self._parts) + 1))
        for operation, cost in zip(self.survey.operations, costs):
            totals[int(operation.backward), operation.segment + 1] += cost
        return totals.cumsum(axis=1).tolist()

    def passes(self, stage: Stage, costs: list[list[float]] | None = None) -> Passes:
        """In picoseconds at the chip's peak rate, or in the `costs` that `by_segment` gave."""
        forward, backward = costs or self._work

        def cost(before: list[float], segments: range) -> float:
            return before[segments.stop] - before[segments.start]

        # The last stage turns straight from its last stretch to the backward pass.
        redone = self._stretches(stage)[: -1 if stage.number == stage.of - 1 else None]
        again = sum(cost(forward, each) for each in redone if self.setting.recomputes and cost(self._work[1], each))
        return Passes(stage.ipu, cost(forward, self._segments(stage)), cost(backward, self._segments(stage)) + again)

    def _segments(self, stage: Stage) -> range:
        return range(*(bisect.bisect_left(self._parts, part) for part in (stage.parts.start, stage.parts.stop)))

    def _stretches(self, stage: Stage) -> list[range]:
        """What is computed again in one piece."""
        segments = self._segments(stage)
        kept = stage.checkpoints | self._marked if stage.of > 1 and self.setting.recomputes else ()
        starts = [segments.start, *(number for number in segments[1:] if number in kept)]
        return [range(start, stop) for start, stop in zip(starts, [*starts[1:], segments.stop])]

    def _stash_and_activations(self, stage: Stage) -> tuple[int, int]:
        setting, liveness = self.setting, self._liveness
        stretches = [liveness.stretch(each) for each in self._stretches(stage)]
        kept = [each.inputs if setting.recomputes else each.saved for each in stretches if each.has_backward]
        peak = max(each.peak_bytes for each in stretches)
        waiting = micro_batches_waiting(setting.schedule, stage.number, stage.of)
        if waiting:
            return (waiting + setting.stashes_current) * liveness.bytes_of(kept), peak
        if stage.number < stage.of - 1:
            return liveness.bytes_of(kept), peak
        return 0, peak + liveness.bytes_of(kept[:-1])

    def _optimizer_state(self, trained: Sequence[Weight]) -> float:
        setting, resident, streamed = self.setting, 0.0, 0.0
        for weight in trained:
            shards = setting.shards if weight.elements >= chips.LEAST_SHARDED_ELEMENTS else 1
            for size in setting.storage[weight.identity].states:
                held = -(-weight.elements // shards) * size
                if setting.off_chip and weight.elements >= chips.LEAST_OFF_CHIP_ELEMENTS:
                    streamed = max(streamed, held)
                else:
                    resident += held
        return resident + streamed
