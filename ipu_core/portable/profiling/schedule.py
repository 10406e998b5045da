"""The pipeline's schedules: "grouped", "interleaved" and "sequential". Times leave out the weight update."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, Sequence


class Passes(NamedTuple):
    """A stage's time for one micro batch. `backward` includes any recomputation."""

    ipu: int
    forward: float
    backward: float


class Slot(NamedTuple):
    ipu: int
    micro_batch: int
    backward: bool
    start: float
    length: float


def micro_batches_waiting(schedule: str, stage: int, stages: int) -> int:
    return {"grouped": 2, "interleaved": 1, "sequential": 0}[schedule] * (stages - 1 - stage)


def utilisation(schedule: str, stages: Sequence[Passes], micro_batches: int) -> float:
    ipus = [[each for each in stages if each.ipu == ipu] for ipu in {each.ipu for each in stages}]
    passes = [(sum(each.forward for each in held), sum(each.backward for each in held)) for held in ipus]
    busy, cycles = micro_batches * sum(map(sum, passes)), micro_batches + len(stages) - 1
    update = {
        "grouped": cycles * max(map(sum, passes)),
        "interleaved": 2 * cycles * max(map(max, passes)),
        "sequential": busy,
    }[schedule]
    return busy / (len(ipus) * update)


def timeline(schedule: str, stages: Sequence[Passes], micro_batches: int) -> list[Slot]:
    """IPUs move in step: each cycle lasts until the busiest has finished."""
    count, cycles = len(stages), defaultdict(list)
    between = {"grouped": 1, "interleaved": 2, "sequential": 2 * count}[schedule]
    turn = 2 * count - (2 if schedule == "grouped" else 1)
    for micro_batch in range(micro_batches):
        for number, stage in enumerate(stages):
            cycles[between * micro_batch + number].append((False, stage.ipu, micro_batch, stage.forward))
            cycles[between * micro_batch + turn - number].append((True, stage.ipu, micro_batch, stage.backward))
    slots, now = [], 0.0
    for cycle in sorted(cycles):
        free_at = dict.fromkeys((stage.ipu for stage in stages), now)
        for backward, ipu, micro_batch, length in sorted(cycles[cycle]):
            slots.append(Slot(ipu, micro_batch, backward, free_at[ipu], length))
            free_at[ipu] += length
        now = max(free_at.values())
    return slots
