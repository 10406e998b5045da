"""Regrouping collated batches into batches of another size."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
import torch

from ._nested import map_children
from .poptorch_core import Error


class Rebatched:
    """Regroups pieces of any size into batches of `size` rows."""

    def __init__(self, pieces: Iterable[Any], size: int, drop_last: bool) -> None:
        self._pieces = pieces
        self._size = size
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[Any]:
        waiting: list[Any] = []
        rows = 0
        for piece in self._pieces:
            waiting.append(piece)
            rows += _rows(piece)
            while rows >= self._size:
                joined = _map_columns(_join, *waiting)
                yield _map_columns(lambda column: column[: self._size], joined)
                rows -= self._size
                waiting = [_map_columns(lambda column: column[self._size :], joined)] if rows else []
        if rows and not self._drop_last:
            yield _map_columns(_join, *waiting)


def _map_columns(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A column has an entry for each row: it is a tensor, an array, or a sequence of such things as strings."""
    containers = (torch.Tensor, np.ndarray, Mapping, list, tuple)
    is_nested = isinstance(first, (list, tuple)) and any(isinstance(child, containers) for child in first)
    if is_nested or isinstance(first, Mapping):
        return map_children(functools.partial(_map_columns, function), first, *others)
    if not isinstance(first, containers) or getattr(first, "ndim", 1) == 0:
        raise Error(
            f"DataLoaderMode.AsyncRebatched cannot regroup {first!r}, which has no rows. Use DataLoaderMode.Async."
        )
    return function(first, *others)


def _rows(piece: Any) -> int:
    lengths: set[int] = set()
    _map_columns(lambda column: lengths.add(len(column)), piece)
    if len(lengths) != 1:
        raise Error(f"DataLoaderMode.AsyncRebatched needs one number of rows in a batch, but found {sorted(lengths)}.")
    return lengths.pop()


def _join(*columns: Any) -> Any:
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(columns)
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return type(columns[0])(entry for column in columns for entry in column)
