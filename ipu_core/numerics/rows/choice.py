"""Whose matmul a process uses on a CPU: `own`, with its row programs, or `torch`.

The rule looks at the instruction set, and never at a clock. A timed choice would give one seed different bits on a
busy day.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from ipu_core.numerics import native
from ipu_core.numerics.build import VECTOR_FLAGS

from .native import Library, load

VARIABLE = "IPU_CORE_MATMUL"
OWN, TORCH = "own", "torch"
_recorded: object = None
_unbuilt: set[str] = set()  # The instruction sets whose library failed to build.


def current_matmul() -> str:
    asked = os.environ.get(VARIABLE) or None
    if asked not in (None, OWN, TORCH):
        raise ValueError(f"{VARIABLE} must be {OWN} or {TORCH}, not {asked!r}.")
    if (asked or _recorded) == TORCH:
        return TORCH
    path = native.current_path()
    is_possible = path in VECTOR_FLAGS and path not in _unbuilt
    if asked and not is_possible:
        raise ValueError(f"{VARIABLE}={OWN} needs a C++ compiler, and a CPU with AVX2 or AVX-512.")
    return OWN if is_possible else TORCH


@contextlib.contextmanager
def as_recorded(matmul: object) -> Iterator[None]:
    """Choose as a saved run did, unless the variable is set. A run from before there was a choice used torch's."""
    global _recorded
    before, _recorded = _recorded, matmul or TORCH
    try:
        yield
    finally:
        _recorded = before


def current_library() -> Library | None:
    """The row programs for the instruction set in use, built if need be, or None where torch's kernels are to run."""
    if current_matmul() == TORCH:
        return None
    library = load(VECTOR_FLAGS[native.current_path()])
    if library is None:
        _unbuilt.add(native.current_path())
    return library
