"""A format as the kernels take it: `IpuGrid` of `ops/numerics.h`."""

from __future__ import annotations

import ctypes
import functools
import struct

from ipu_core.formats import Format

INFINITY = 0x7F800000


class Grid(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("dropped_bits", "least_normal", "small", "large", "largest")),
        ("negative_zero", ctypes.c_int32),
        ("anchor", ctypes.c_float),
        ("error_scale", ctypes.c_float),
    )


def bits_of(value: float) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]


@functools.lru_cache(maxsize=None)
def grid_of(format: Format) -> Grid:
    dropped = 23 - format.mantissa_bits
    if format.exponent_bits == 8:  # Its subnormals are float32's, and round as its normal values do.
        least_normal, small, least = 1, 1 << dropped, 1.0
    else:
        least_normal, small, least = bits_of(format.least_normal), bits_of(format.least_normal), format.least
    limits = bits_of(format.largest / 8), bits_of(format.largest)
    grid = Grid(dropped, least_normal, small, *limits, format.negative_zero, least * 2**23, 2**24 / least)
    grid.address = ctypes.addressof(grid)
    return grid
