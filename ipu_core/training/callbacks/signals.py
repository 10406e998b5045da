"""Stopping with a checkpoint once any process has had SIGINT or SIGTERM."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch

from ipu_core import processes
from ipu_core.interfaces import Callback
from ipu_core.processes.signals import Interrupted, signals

from ..loop import Loop


class StopOnSignal(Callback):
    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        # Several processes must agree, so they go by what the call's collective told them all.
        is_signalled = loop.is_signalled or (processes.current().size == 1 and signals.received)
        if is_signalled and not loop.awaits_scores:
            _stop_if_signalled(loop)

    def on_evaluation_batch(self, loop: Loop) -> None:
        _stop_if_signalled(loop)

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        if not loop.is_finished:
            _stop_if_signalled(loop)


def _stop_if_signalled(loop: Loop) -> None:
    number = int(processes.current().gather(torch.tensor(signals.received or 0)).max())
    if number:
        signals.adopt(number)
        loop.request_stop(Interrupted(signals.received or number))
