"""Putting the IPU classes where programs import them from, as they were up to Lightning 2.0."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from . import _version_one
from ._registration import register


def extend(lightning: Any) -> None:
    accelerator, precision, strategy = register(lightning)
    lightning.plugins.IPUPrecisionPlugin = precision
    _version_one.extend(lightning, strategy)
    for package, name, value in (
        (lightning.accelerators, "IPUAccelerator", accelerator),
        (lightning.plugins.precision, "IPUPrecisionPlugin", precision),
        (lightning.strategies, "IPUStrategy", strategy),
    ):
        module_name = f"{package.__name__}.ipu"
        package.ipu = sys.modules.setdefault(module_name, module_from_spec(ModuleSpec(module_name, None)))
        setattr(package.ipu, name, value)
        setattr(package, name, value)
