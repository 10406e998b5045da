"""Chooses between the Triton kernel and torch operations, for a tensor that the C++ kernels cannot take."""

from __future__ import annotations

import functools
import logging
import os
import re
from typing import Callable

import torch

from ipu_core.formats import Format

DEVICE_TYPE = "cuda"  # The tests make this "cpu", for Triton's interpreter.
_OLDEST_TRITON = (3, 7)  # The oldest whose generated code the tests have checked.
_OLDEST_GPU = (8, 0)  # The least compute capability that Triton supports.
_logger = logging.getLogger("ipu_core.numerics")


@functools.lru_cache(maxsize=None)
def triton_rounder(device: torch.device, format: Format, rule: str, stochastic: bool) -> Callable[..., None] | None:
    """`triton_rounding.round_into`, once it has passed its check. None if torch operations are to stand in."""
    if device.type != DEVICE_TYPE or not _is_usable(device):
        return None
    from ipu_core.numerics import triton_check, triton_rounding  # Importing Triton is slow.

    triton_check.check(device, format, rule, stochastic)
    return triton_rounding.round_into


@functools.lru_cache(maxsize=None)
def _is_usable(device: torch.device) -> bool:
    if os.environ.get("IPU_CORE_TRITON") == "0":
        return False
    obstacle = _obstacle(device)
    if obstacle:
        _say_once(obstacle)
    return not obstacle


@functools.lru_cache(maxsize=None)
def _say_once(obstacle: str) -> None:
    _logger.warning(
        "The Triton kernel is unavailable, so torch operations will stand in on the GPU. "
        "They round alike, but take many passes over a tensor. Cause: %s",
        obstacle,
    )


def _obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except (ImportError, OSError) as error:
        return f"Triton cannot be imported: {error}."
    version = getattr(triton, "__version__", "of an unknown version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        return f"Triton is {version}, and the kernel needs {_dotted(_OLDEST_TRITON)} or later."
    if device.type != "cuda":
        return None
    if torch.version.hip:
        return "The kernel is written for NVIDIA's GPUs, and this torch is for ROCm."
    capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_GPU:
        return f"The GPU has compute capability {_dotted(capability)}, and Triton needs {_dotted(_OLDEST_GPU)}."
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds a C module here, and each thing that is missing raises another type.
        return f"Triton cannot start. It needs a C compiler, Python's headers and libcuda: {error}"
    return None


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
