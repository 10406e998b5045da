"""Moving the average of the weights, for `ema.decay`."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_core.interfaces import Callback, Trainer

from ..loop import Loop


class Averaging(Callback):
    """The average itself is part of the trainer's state, since a callback's holds no tensors."""

    def __init__(self, decay: float, trainer: Trainer) -> None:
        self._decay, self._trainer = decay, trainer

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._trainer.average_weights(self._decay)
