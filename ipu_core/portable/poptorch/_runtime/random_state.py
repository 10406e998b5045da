"""A replica's own random stream, which neither moves the host's nor is moved by it."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from ipu_core.numerics import fold

# Keeps dropout's draws apart from those that initialised the weights from the same seed.
_SEED_OFFSET = 0x9E3779B9


class RandomState:
    def __init__(self, seed: int, replica: int, device: torch.device) -> None:
        self.name = f"generator{replica or ''}"
        self._device = device
        seed = fold(seed, replica) if replica else seed
        self.state = torch.Generator(device).manual_seed((seed + _SEED_OFFSET) % 2**63).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Many of torch's random operators take no generator, so the default one is borrowed."""
        hosts = self._swap(self.state)
        try:
            yield
        finally:
            self.state = self._swap(hosts)

    def _swap(self, state: torch.Tensor) -> torch.Tensor:
        if self._device.type == "cpu":
            previous = torch.get_rng_state()
            torch.set_rng_state(state)
        else:
            accelerator = getattr(torch, self._device.type)
            previous = accelerator.get_rng_state(self._device)
            accelerator.set_rng_state(state, self._device)
        return previous
