"""Builds and loads `ops/rows.cpp` for this CPU, and mirrors its types."""

from __future__ import annotations

import ctypes
import enum
import functools
from ctypes import c_bool, c_float, c_int, c_int32, c_int64, c_uint64, c_void_p

from ipu_core.numerics import native

Library = ctypes.CDLL

MOST_SLOTS = MOST_STEPS = 160
MOST_NUMBERED_ROWS = 1 << 24  # Or columns. Their numbers are held in float32.
LONGEST_WHOLE_ROW = 512  # Of a matmul's result, for a step that reduces rows to follow it.
_SIGNATURES = {
    "ipu_run_rows": (c_bool, [c_void_p, c_void_p, c_void_p, c_int]),
    "ipu_run_chain": (c_bool, [c_int, c_void_p, c_void_p, c_void_p, c_void_p]),
    "ipu_bernoulli": (None, [c_void_p, c_void_p, c_int64, c_int64]),
}


class Op(enum.IntEnum):
    """Of the slots a, b and c, and a scalar s. In a gradient, a is that of the result."""

    COPY = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    ADD_SCALAR = enum.auto()
    MULTIPLY_SCALAR = enum.auto()
    DIVIDE_SCALAR = enum.auto()
    FILL = enum.auto()  # s where b is not 0, and otherwise a.
    RELU = enum.auto()
    KEEP_ABOVE = enum.auto()  # 0 where b <= s, and otherwise a.
    RESTORE_BELOW = enum.auto()  # b where b <= s, and otherwise a.
    GELU = enum.auto()
    GELU_GRADIENT = enum.auto()  # An activation's gradient has its input in b.
    TANH_GELU = enum.auto()
    TANH_GELU_GRADIENT = enum.auto()
    SILU = enum.auto()
    SILU_GRADIENT = enum.auto()
    SPREAD = enum.auto()  # A row's number a, in all its columns.
    ONE_HOT = enum.auto()  # A row's number a in the column b, and zeros in the others.
    NORMALISE = enum.auto()  # (a - b) * c, with a row's numbers b and c.
    COPY_BY_COLUMNS = enum.auto()
    ROUND = enum.auto()  # If b is not a, it has each row's number in the tensor whose random bits are wanted.
    ROUND_STOCHASTICALLY = enum.auto()
    SUM_COLUMNS = enum.auto()
    # The rest need whole rows.
    SOFTMAX = enum.auto()
    SAFE_SOFTMAX = enum.auto()
    SOFTMAX_GRADIENT = enum.auto()  # These gradients have the result in b.
    LOG_SOFTMAX = enum.auto()
    LOG_SOFTMAX_GRADIENT = enum.auto()
    MOMENTS = enum.auto()  # Writes a's mean to b, and 1 / sqrt(variance + s) to c.
    NORMALISE_GRADIENT = enum.auto()  # Through the moments too. c is as MOMENTS wrote it.


class Kind(enum.IntEnum):
    SCRATCH = 0
    RESULT_OF_PRODUCT = enum.auto()
    ROWS = enum.auto()
    ROW_NUMBERS = enum.auto()
    COLUMN_SUMS = enum.auto()


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("op", "to", "a", "b", "c")),
        ("scalar", c_float),
        ("grid", c_void_p),
        ("tally", c_void_p),
        ("site", c_uint64),
        ("first_element", c_int64),
    )


class Slot(ctypes.Structure):
    _fields_ = (("kind", c_int64), ("sizes", c_int64 * 2), ("strides", c_int64 * 3), ("column_stride", c_int64))


class Product(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("terms", "rows", "inner_batch")),
        ("left", c_int64 * 4),
        ("right", c_int64 * 4),
    )


class Program(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "columns", "needs_whole_rows")),
        *((name, c_int64) for name in ("first_tensor", "slot_count", "step_count")),
        ("product", Product),
        ("slots", ctypes.POINTER(Slot)),
        ("steps", ctypes.POINTER(Step)),
    )


@functools.lru_cache(maxsize=None)
def load(flags: tuple[str, ...]) -> Library | None:
    notice = "Our C++ matmul is unavailable, so torch's slower one will run."
    return native.open_library("rows", flags, _SIGNATURES, notice)
