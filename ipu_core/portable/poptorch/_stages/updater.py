"""Updating one process's share of the weights, with the random bits that one process would use for them all."""

from __future__ import annotations

from typing import Any, Collection

import torch
from torch import Tensor

from ipu_core.formats import Format
from ipu_core.processes.group import Group

from .._runtime.accumulators import HalfAccumulator
from .._runtime.updater import Part, Updater
from ..options import Options


class StageUpdater(Updater):
    """A weight's random bits hang on its bucket and its place there, so the buckets are those of the whole model.

    One that has none of this process's weights takes no memory. In one that has some, the others are zeros.
    """

    def __init__(self, own: Collection[str], stages: Group, *arguments: Any) -> None:
        self._own = own
        super().__init__(*arguments)
        self._stages = stages
        self._parts = [part for part in self._parts if not part.bucket.weights.is_meta]
        self._zero_gradients: dict[int, Tensor] = {}
        for part in self._parts:
            others = {place: name for place, name in zip(part.places, part.names) if name not in own}
            padding = sum(self._shapes[name].numel() for name in others.values())
            self._arithmetic.uncounted.update(dict.fromkeys(part.sites, padding))
            for place, name in others.items() if isinstance(part.accumulator, HalfAccumulator) else ():
                self._zero_gradients[place] = part.bucket.weights.new_zeros(self._shapes[name])

    def accumulate_own(self, gradients: dict[int, Tensor], position: int) -> None:
        """By their places among all the trained weights."""
        given = {**self._zero_gradients, **gradients}
        every: list[Any] = [given.get(place) for place in range(len(self._shapes))]
        self.accumulate(every, range(position, position + 1))

    def read_state(self, copy: bool = True) -> dict[str, Tensor]:
        return self._only_own(super().read_state(copy))

    def write_state(self, state: dict[str, Tensor]) -> None:
        super().write_state(self._only_own(state))

    def _only_own(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        others = self._shapes.keys() - self._own
        return {key: value for key, value in state.items() if key.partition("___")[2] not in others}

    def _new_part(
        self, names: list[str], settings: dict[str, Any], format: Format, options: Options, device: torch.device
    ) -> Part:
        is_held = any(name in self._own for name in names)
        return super()._new_part(names, settings, format, options, device if is_held else torch.device("meta"))
