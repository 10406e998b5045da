"""The one place that chooses between Graphcore's SDK and our portable implementation of its APIs."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from typing import Any

import torch

from ipu_core.config import InputError
from ipu_core.portable import device as emulation
from ipu_core.portable import poptorch as portable_poptorch


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str  # "ipu", "cuda" or "cpu"
    reason: str

    @property
    def emulated(self) -> bool:
        return self.kind != "ipu"

    def __str__(self) -> str:
        if self.kind == "ipu":
            return f"ipu, through Graphcore's SDK ({self.reason})"
        detail = torch.cuda.get_device_name() if self.kind == "cuda" else f"threads: {torch.get_num_threads()}"
        return f"{self.kind} ({detail}), as IPU emulation ({self.reason})"


_selected = Device("cpu", "the default")


def select(requested: str) -> Device:
    """Settle `device=`. From here on, the functions below give that device's APIs."""
    global _selected
    _selected = _choose(requested)
    if _selected.emulated:
        emulation.set_device(_selected.kind)
    return _selected


def poptorch() -> Any:
    return portable_poptorch if _selected.emulated else importlib.import_module("poptorch")


def ipu_strategy() -> Any:
    """Lightning's `IPUStrategy` class, with the "ipu" accelerator registered."""
    if _selected.emulated:
        return importlib.import_module("ipu_core.portable.lightning").IPUStrategy
    strategy = getattr(importlib.import_module("pytorch_lightning.strategies"), "IPUStrategy", None)
    if strategy is None:
        raise InputError(
            "trainer=lightning on an IPU needs a Lightning that has its own IPUStrategy. "
            "Install 'pytorch-lightning==2.0.*', or use trainer=poptorch."
        )
    return strategy


def runtime_state(executor: Any) -> dict[str, Any]:
    """What decides the bits of an emulated run beyond its config. The SDK exposes nothing of the kind."""
    return {"threads": torch.get_num_threads(), **executor._runtime_state()} if _selected.emulated else {}


def _choose(requested: str) -> Device:
    if requested == "cpu":
        return Device("cpu", "device=cpu")
    if requested == "cuda":
        if not torch.cuda.is_available():
            raise InputError(f"device=cuda, but torch {torch.__version__} sees no GPU. Use device=cpu.")
        return Device("cuda", "device=cuda")
    obstacle = _obstacle_to_ipu()
    if obstacle is None:
        return Device("ipu", f"device={requested}")
    if requested == "ipu":
        raise InputError(
            f"device=ipu needs Graphcore's SDK and an IPU, but {obstacle}. Install and enable the Poplar SDK, "
            "or use device=auto to emulate the IPU."
        )
    if torch.cuda.is_available():
        return Device("cuda", f"device=auto: {obstacle}")
    return Device("cpu", f"device=auto: {obstacle}, and there is no GPU")


def _obstacle_to_ipu() -> str | None:
    if importlib.util.find_spec("poptorch") is None:
        return "the SDK is not installed"
    try:
        sdk = importlib.import_module("poptorch")
    except (ImportError, OSError) as error:
        return f"the SDK's poptorch fails to import ({error})"
    if not hasattr(sdk, "ipuHardwareIsAvailable"):
        return f"the poptorch found is not the SDK's ({sdk!r})"
    return None if sdk.ipuHardwareIsAvailable() else "the SDK finds no IPU"
