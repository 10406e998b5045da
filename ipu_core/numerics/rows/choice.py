"""Whose matmul a process uses on a CPU: `own`, with its row programs, or `torch`.

The rule looks at the instruction set, and never at a clock. A timed choice would give one seed different bits on a
busy day.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Mapping

from ipu_core.numerics import native
from ipu_core.numerics.build import VECTOR_FLAGS

from .native import Library, load

VARIABLE = "IPU_CORE_MATMUL"
OWN, TORCH = "own", "torch"
_recorded: str | None = None
_unbuilt: set[str] = set()  # The instruction sets whose library failed to build.


def current_matmul() -> str:
    check_variable()
    return OWN if (os.environ.get(VARIABLE) or _recorded) != TORCH and _is_possible() else TORCH


def check_variable() -> None:
    asked = os.environ.get(VARIABLE)
    if asked not in (None, "", OWN, TORCH):
        raise ValueError(f"{VARIABLE} must be {OWN} or {TORCH}, not {asked!r}.")
    if asked == OWN and not _is_possible():
        raise ValueError(f"{VARIABLE}={OWN} needs a C++ compiler, and a CPU with AVX2 or AVX-512.")


def _is_possible() -> bool:
    return native.current_path() in VECTOR_FLAGS.keys() - _unbuilt


def recorded_matmul(runtime: Mapping[str, Any]) -> str | None:
    """From a checkpoint's runtime or a summary. A run that took steps before there was a choice used torch's."""
    return runtime.get("matmul", TORCH if "fused_micro_batches" in runtime else None)


@contextlib.contextmanager
def as_recorded(runtime: Mapping[str, Any]) -> Iterator[None]:
    """Choose as a saved run did, unless the variable is set."""
    global _recorded
    before, _recorded = _recorded, recorded_matmul(runtime)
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
