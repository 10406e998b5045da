"""Builds and loads `ops/layers.cpp` for this CPU."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from typing import Any

from ipu_core.numerics import native
from ipu_core.numerics.build import VECTOR_FLAGS

Library = ctypes.CDLL

_OUTPUT = [c_void_p, c_void_p, c_void_p, c_int]
# Each also takes a last argument: the number of threads.
_ARGUMENTS: dict[str, list[Any]] = {
    "ipu_adam": [*[c_void_p] * 4, c_int64, *[c_float] * 9],
    "ipu_convolve": [*[c_void_p] * 5, *_OUTPUT],
    "ipu_convolution_input_gradient": [*[c_void_p] * 4, *_OUTPUT],
    "ipu_convolution_weight_gradients": [c_void_p] * 6,
    "ipu_max_pool": [c_void_p] * 4,
    "ipu_max_pool_gradient": [c_void_p] * 4,
    "ipu_norm_statistics": [*[c_void_p] * 4, c_int64, c_int, c_double, c_double, c_void_p],
    "ipu_norm_weight_gradients": [*[c_void_p] * 5, c_int64, c_int, c_void_p],
    "ipu_normalise": [*[c_void_p] * 5, c_int64, c_int, *_OUTPUT],
    "ipu_norm_input_gradient": [*[c_void_p] * 6, c_int64, c_int, *_OUTPUT],
}


def current_library() -> Library | None:
    """The layers for the instruction set in use, or None where torch's are to run."""
    flags = VECTOR_FLAGS.get(native.current_path())
    return load(flags) if flags else None


@functools.lru_cache(maxsize=None)
def load(flags: tuple[str, ...]) -> Library | None:
    signatures = {name: (None, [*arguments, c_int]) for name, arguments in _ARGUMENTS.items()}
    notice = "The C++ layers are unavailable, so torch's slower ones will run."
    return native.open_library("layers", flags, signatures, notice)
