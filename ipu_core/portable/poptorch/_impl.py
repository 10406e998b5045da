"""The SDK's private module of this name, as far as libraries import it."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..absent import absent_from
from . import _wrapping
from .ops import isRunningOnIpu
from .poptorch_core import Error

__all__ = ["createPoptorchError", "isRunningOnIpu", "isWrapped", "rewrapModelIfNecessary", "unwrapModelIfNecessary"]
__getattr__ = absent_from("poptorch._impl")


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


def isWrapped(obj: Any) -> bool:
    """Whether this is a module that a `trainingModel` holds."""
    return isinstance(obj, nn.Module) and _wrapping.is_wrapped(obj)


def unwrapModelIfNecessary(model: nn.Module) -> None:
    """Make a module that is being trained a plain one, with the device's weights."""
    _wrapping.set_aside(model)


def rewrapModelIfNecessary(model: nn.Module) -> None:
    _wrapping.resume(model)
