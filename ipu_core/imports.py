"""Importing a large library without paying for Python's garbage collector."""

from __future__ import annotations

import gc
import importlib
import sys
from types import ModuleType


def import_for_good(name: str) -> ModuleType:
    """A framework makes half a million objects that never die, which the collector would walk again and again.

    It never again looks at anything that is alive afterwards, so call this before any of a user's code runs.
    """
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.collect()
    gc.disable()
    try:
        module = importlib.import_module(name)
        gc.freeze()
        return module
    finally:
        gc.enable()
