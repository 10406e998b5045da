"""What importing the SDK's `poptorch` does to a process. Ours does it only when imported under that name."""

from __future__ import annotations

from types import ModuleType

from torch import nn

from . import _hardware, _logging


def extend(module: ModuleType) -> None:
    _logging.log_to_the_console()
    # The SDK's executor hands out its parameters in a wrapper that has this method. Ours hands out the parameters.
    nn.Parameter.replicaGrouping = _hardware.replicaGrouping  # type: ignore[attr-defined]
