"""What the processes of a pipeline did in one step, by their own clocks."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from .schedule import Passes, Slot


class Measured(NamedTuple):
    """In its slots and passes, `ipu` is the number of the process."""

    step: int
    slots: list[Slot]

    @classmethod
    def of(cls, step: int, processes: Sequence[Sequence[Any]]) -> Measured:
        """From each process's passes: the micro batch, whether it is backward, the start and the end."""
        origin = min(start for passes in processes for _, _, start, _ in passes)
        slots = [
            Slot(process, micro_batch, backward, start - origin, end - start)
            for process, passes in enumerate(processes)
            for micro_batch, backward, start, end in passes
        ]
        return cls(step, slots)

    @property
    def seconds(self) -> float:
        return max(slot.start + slot.length for slot in self.slots)

    @property
    def micro_batches(self) -> int:
        return 1 + max(slot.micro_batch for slot in self.slots)

    @property
    def passes(self) -> list[Passes]:
        """Each process's mean times for one micro batch."""
        totals = {slot.ipu: [0.0, 0.0] for slot in self.slots}
        for slot in self.slots:
            totals[slot.ipu][slot.backward] += slot.length
        count = self.micro_batches
        return [Passes(process, forward / count, backward / count) for process, (forward, backward) in totals.items()]

    @property
    def utilisation(self) -> float:
        return sum(slot.length for slot in self.slots) / (len(self.passes) * self.seconds)
