"""Loads the C++ kernels declared in `ops/numerics.h`, and chooses between them and torch operations."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import logging
import threading
from ctypes import c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import Any, Iterator, Mapping, Sequence

import torch

from ipu_core.numerics.build import BuildError, library_path

_logger = logging.getLogger("ipu_core.numerics")
_SIGNATURES = {
    "ipu_path_name": (c_char_p, [c_int]),
    "ipu_select_path": (None, [c_int]),
    "ipu_plan_bytes": (c_int64, []),
    "ipu_plan_rounding": (None, [c_void_p, c_int, c_void_p, c_void_p, c_int]),
    "ipu_round": (None, [c_void_p] * 5 + [c_uint64, c_int, c_void_p, c_int]),
    "ipu_round_scaled": (None, [*[c_void_p] * 4, c_int, c_int, c_void_p, c_int, c_void_p, c_uint64, c_void_p, c_int]),
    "ipu_half_partials": (None, [c_void_p] * 5 + [c_uint64, c_int, c_void_p, c_int]),
}
_loading = threading.Lock()
_forced_path: str | None = None


@functools.lru_cache(maxsize=None)
def kernels() -> ctypes.CDLL | None:
    """Return the C++ kernels, or None if torch operations are to stand in for them."""
    with _loading:
        return None if _forced_path == "torch" else _load()


def available_paths() -> list[str]:
    """Name the implementations that run on this CPU, fastest first. They all round to the same bits."""
    with _loading:
        library = _load()
    if library is None:
        return ["torch"]
    names = itertools.takewhile(bool, map(library.ipu_path_name, itertools.count()))
    return [*(name.decode() for name in names), "torch"]


def current_path() -> str:
    return _forced_path or available_paths()[0]


@contextlib.contextmanager
def use_path(name: str) -> Iterator[None]:
    """Make the whole process use one of `available_paths()` for a while, to test or to time it."""
    if name not in available_paths():
        raise ValueError(f"The path {name!r} is not available. Choose from: {', '.join(available_paths())}.")
    previous = _forced_path
    _force_path(name)
    try:
        yield
    finally:
        _force_path(previous)


def _force_path(name: str | None) -> None:
    global _forced_path
    _forced_path = name
    kernels.cache_clear()
    library = kernels()
    if library is not None:
        library.ipu_select_path(available_paths().index(name) if name else 0)


@functools.lru_cache(maxsize=None)
def _load() -> ctypes.CDLL | None:
    notice = (
        "The C++ kernels are unavailable, so torch operations will stand in. "
        "They round alike, but are slower: many times so below float32."
    )
    return open_library("numerics", (), _SIGNATURES, notice)


def open_library(name: str, flags: Sequence[str], signatures: Mapping[str, Any], notice: str) -> ctypes.CDLL | None:
    """Build and load one of our libraries, on torch's threads. If that fails, log the notice and return None.

    `signatures` has each function's result type and argument types.
    """
    try:
        library = ctypes.CDLL(str(library_path(name, flags)))
    except (BuildError, OSError) as error:
        _logger.warning("%s Cause: %s", notice, error)
        return None
    for symbol, (result, arguments) in {**signatures, "ipu_use_openmp": (None, [c_void_p])}.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, arguments
    library.ipu_use_openmp(torch_openmp())
    return library


def torch_openmp() -> c_void_p | None:
    """Return the entry to torch's own thread pool, or None if torch was built without OpenMP."""
    # A lookup in a library also searches those that it depends on.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if entry is None else ctypes.cast(entry, c_void_p)
