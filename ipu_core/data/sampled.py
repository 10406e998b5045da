"""The indices that a user's sampler gives, made the same in every process and after a resume."""

from __future__ import annotations

import itertools
from typing import Any

from ipu_core.config import InputError

from .generators import is_generator, seed_all


class Sampled:
    def __init__(self, sampler: Any, seed: int, name: str) -> None:
        self._sampler, self._seed, self._name = sampler, seed, name
        self._length, self._epoch = len(sampler), 0
        self._first = self._latest = self._drawn(0)

    def __len__(self) -> int:
        return self._length

    def indices(self, epoch: int) -> list[Any]:
        if epoch and epoch != self._epoch:
            # A user's sampler may keep state, as by shuffling a list in place, so it goes through every epoch.
            is_torchs = type(self._sampler).__module__.startswith("torch.")
            for each in range(epoch if is_torchs else min(self._epoch + 1, epoch), epoch + 1):
                self._epoch, self._latest = each, self._drawn(each)
        return self._latest if epoch else self._first

    def _drawn(self, epoch: int) -> list[Any]:
        sampler = self._sampler
        seed_all([epoch, 3, self._seed], filter(is_generator, getattr(sampler, "__dict__", {}).values()))
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        indices = list(itertools.islice(sampler, len(sampler)))
        if len(indices) != self._length:
            raise InputError(
                f"The {self._name} data's {type(sampler).__name__} gave {len(indices):,} indices in epoch {epoch}, but "
                f"its length was {self._length:,}. Every epoch must have that many."
            )
        return indices
