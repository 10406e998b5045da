"""What Graphcore's build adds to TensorFlow's and Keras's own modules. This runs while they are being imported."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def extend(module: ModuleType) -> None:
    name = module.__name__
    if name == "tensorflow":
        vars(module)["python"] = sys.modules["tensorflow.python"]
        _add_lazy_ipu(sys.modules["tensorflow.python"], "tensorflow.python.ipu")
    elif name.endswith(".ipu"):
        from . import _version1

        _version1.follow_the_program()
    elif name.endswith(".optimizers"):
        # Keras 2.6's optimisers are now called legacy. Their successors ignore `lr=` and refuse `decay=`.
        vars(module).update({key: each for key, each in vars(module.legacy).items() if isinstance(each, type)})
    else:
        _add_lazy_ipu(module, f"{__package__}.ipu.keras")


def _add_lazy_ipu(module: ModuleType, target: str) -> None:
    def look_up(name: str) -> Any:
        if name != "ipu":
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return importlib.import_module(target)

    # TensorFlow wraps its version 1 modules, and the wrapper asks the module inside.
    vars(getattr(module, "_tfmw_wrapped_module", module))["__getattr__"] = look_up
