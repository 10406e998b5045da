"""Describes a matmul or convolution as tables of offsets, so that one kernel can run them all.

The tables mirror `IpuProduct` in `ops/numerics.h`.
"""

from __future__ import annotations

import ctypes
from typing import Sequence

import numpy as np

PASS_TERMS = 16
CHAIN_PASSES = 32

# The columns of an axis table.
LEFT, RIGHT, OUTPUT, LOGICAL = range(4)


class _Tables(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch_count", "row_count", "column_count", "pass_count")),
        *((name, ctypes.c_void_p) for name in ("batches", "rows", "columns", "terms", "passes")),
    )


class Product:
    """`output[batch, row, column] = sum(left[batch, row, term] * right[batch, term, column])`.

    Each axis is a table from `axis()`. An element lies at the sum of the offsets of its indices.
    """

    def __init__(
        self,
        batches: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        terms: np.ndarray,
        passes: np.ndarray,
    ) -> None:
        # Vector lanes are columns. With very few, as in a depthwise convolution, the transpose fills them.
        self.swapped = len(columns) < 4 and len(rows) > len(columns)
        if self.swapped:
            order = [RIGHT, LEFT, OUTPUT, LOGICAL]
            batches, rows, columns, terms = (table[:, order] for table in (batches, columns, rows, terms))
        tables = [
            np.ascontiguousarray(table, dtype=np.int64) for table in (batches, rows, columns, terms[:, :OUTPUT], passes)
        ]
        self.batches, self.rows, self.columns, self.terms, self.passes = tables
        self.multiplications = len(batches) * len(rows) * len(columns) * len(terms)
        counts = map(len, (batches, rows, columns, passes))
        self._tables = _Tables(*counts, *(table.ctypes.data for table in tables))
        self.address = ctypes.addressof(self._tables)


def axis(
    sizes: Sequence[int],
    *,
    left: Sequence[int] = (),
    right: Sequence[int] = (),
    output: Sequence[int] = (),
    logical: Sequence[int] = (),
) -> np.ndarray:
    """Tabulate the offsets of a row-major grid of indices, given its strides in the tensors that have it."""
    table = np.zeros((1, 4), dtype=np.int64)
    for dimension, size in enumerate(sizes):
        steps = [strides[dimension] if strides else 0 for strides in (left, right, output, logical)]
        table = (table[:, None] + np.outer(np.arange(size, dtype=np.int64), steps)).reshape(-1, 4)
    return table


def split_into_passes(length: int, positions: Sequence[int] = (0,)) -> np.ndarray:
    """Cut `length` terms at each kernel position into passes: rows of (number, first term, term count)."""
    starts = np.arange(0, length, PASS_TERMS, dtype=np.int64)
    numbers = np.asarray(positions, dtype=np.int64)[:, None] * len(starts) + np.arange(len(starts))
    first_terms = np.arange(len(positions))[:, None] * length + starts
    term_counts = np.broadcast_to(np.minimum(length - starts, PASS_TERMS), numbers.shape)
    return np.stack([numbers, first_terms, term_counts], axis=-1).reshape(-1, 3)
