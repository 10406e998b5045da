"""The order in which the Triton kernel visits a tensor of any strides: that of its memory."""

from __future__ import annotations

import math
from typing import NamedTuple


class Axis(NamedTuple):
    """Its size, and how far a step along it moves in three ways."""

    size: int
    stride: int  # In memory.
    step: int  # In a slice's row-major order, from which the random bits come.
    column: int  # Along a row whose last block is short.


class Walk(NamedTuple):
    """A slice as runs, each of which is a block or a single value."""

    axes: tuple[Axis, ...]  # Over the runs, innermost first.
    runs: int
    slice_stride: int
    length: int  # Of the rows that are cut into blocks.
    stride: int  # Within a block.


def walk_of(shape: tuple[int, ...], strides: tuple[int, ...], slices: int, block: int, ordered: bool) -> Walk:
    """Blocks run along the last dimension. `ordered` says that each element's index matters."""
    axes = [Axis(size, strides[d], math.prod(shape[d + 1 :]) * ordered, 0) for d, size in enumerate(shape)]
    slice_stride = axes.pop(0).stride if slices > 1 else 0
    row = Axis(1, 0, 0, 0)
    if block and axes:
        row = axes.pop()
        axes.append(Axis(-(-row.size // block), row.stride * block, row.step * block, block if row.size % block else 0))
    merged: list[Axis] = []
    for axis in sorted((each for each in axes if each.size > 1), key=lambda each: each.stride):
        if merged and axis[1:] == tuple(merged[-1].size * move for move in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    runs = math.prod(axis.size for axis in merged)
    return Walk(tuple(merged) or (Axis(1, 0, 0, 0),), runs, slice_stride, row.size, row.stride)
