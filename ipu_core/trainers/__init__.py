"""One trainer for each API, and what they share."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["Classifier", "LightningTrainer", "PopTorchTrainer", "TensorFlowTrainer"]

_MODULES = {
    "Classifier": "ipu_core.tasks.classification",
    "LightningTrainer": ".lightning",
    "PopTorchTrainer": ".poptorch_loop",
    "TensorFlowTrainer": ".tensorflow",
}


def __getattr__(name: str) -> Any:
    # On demand, so that a run imports only its own trainer's framework.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
