"""The torch device that stands in for the IPU."""

from __future__ import annotations

import torch

_device = torch.device("cpu")


def set_device(device: str | torch.device) -> None:
    """Emulate on `device` from now on. An executor stays on the device that it was compiled for."""
    global _device
    _device = torch.device(device)


def get_device() -> torch.device:
    return _device
