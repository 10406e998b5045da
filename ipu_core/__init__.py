"""Hydra-configured training experiments for Graphcore IPUs, which also run on a CPU or GPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Run, RunError, load, train
    from .config import InputError
    from .interfaces import Callback

__version__ = "0.1.0"
__all__ = ["Callback", "InputError", "Run", "RunError", "load", "train"]

# Each name is imported on first use, so that `import ipu_core` loads no library.
_MODULES = {**dict.fromkeys(__all__, "api"), "InputError": "config", "Callback": "interfaces"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
