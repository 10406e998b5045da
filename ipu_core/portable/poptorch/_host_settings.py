"""Keeping the host's global torch settings from reaching the device's arithmetic."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from ..device import exact_on_gpus


@contextlib.contextmanager
def without_host_settings(device: torch.device, tracing: bool = False) -> Iterator[None]:
    """The IPU has no autocast and no float64. A default of half decides what `forward` creates, and no more."""
    default = torch.get_default_dtype()
    with contextlib.ExitStack() as undo:
        if device.type != "meta" and torch._C._is_any_autocast_enabled():  # The meta device has none.
            undo.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            undo.enter_context(exact_on_gpus())
        if default != torch.float32 and not (tracing and default == torch.half):
            undo.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(torch.float32)
        yield
