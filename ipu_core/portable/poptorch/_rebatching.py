"""Regrouping collated batches into batches of another size."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
import torch

from .. import strict
from ._nested import fill, map_children, parsers, tensors_in
from .poptorch_core import Error


class Noted:
    """A batch sampler, and the batches that it has given and no one has yet taken."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.waiting: collections.deque[list[int]] = collections.deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self.waiting.clear()
        for indices in self._sampler:
            self.waiting.append(list(indices))
            yield indices


class Combined:
    """Joins micro batches, each collated on its own, `count` at a time. `pieces` is a loader with a `Noted` sampler."""

    def __init__(self, pieces: Any, count: int, drop_last: bool) -> None:
        self.pieces = pieces
        self._count = count
        self._drop_last = drop_last

    def __len__(self) -> int:
        return (len(self.pieces) + (0 if self._drop_last else self._count - 1)) // self._count

    def __iter__(self) -> Iterator[Any]:
        pieces = iter(self.pieces)
        while group := list(itertools.islice(pieces, self._count)):
            rows = [row for _ in group for row in self.pieces.batch_sampler.waiting.popleft()]
            if len(group) == self._count or not self._drop_last:
                yield self._joined(group, rows)

    def _joined(self, group: list[Any], rows: list[int]) -> Any:
        try:
            return _map_columns(_join, *group)
        except Error as error:
            strict.breach("collating", error)
        return self.pieces.collate_fn([self.pieces.dataset[row] for row in rows])


class Rebatched:
    """Regroups pieces of any size into batches of `size` rows.

    `whole` gives batches that need no regrouping. They stand in, with a warning, if the pieces have no rows.
    """

    def __init__(self, pieces: Iterable[Any], size: int, drop_last: bool, whole: Iterable[Any] | None = None) -> None:
        self.pieces = pieces
        self._whole = whole
        self._size = size
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[Any]:
        waiting: list[Any] = []
        rows = 0
        for number, piece in enumerate(self.pieces):
            waiting.append(piece)
            try:
                rows += _rows(piece)
            except Error as error:
                if number or self._whole is None:
                    raise
                strict.breach("rebatching", error)
                yield from self._whole
                return
            while rows >= self._size:
                joined = _map_columns(_join, *waiting)
                yield _map_columns(lambda column: column[: self._size], joined)
                rows -= self._size
                waiting = [_map_columns(lambda column: column[self._size :], joined)] if rows else []
        if rows and not self._drop_last:
            yield _map_columns(_join, *waiting)


def _map_columns(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A column has an entry for each row: it is a tensor, an array, or a sequence of such things as strings."""
    if type(first) in parsers:
        return fill(first, list(map(function, *map(tensors_in, (first, *others)))))
    containers = (torch.Tensor, np.ndarray, Mapping, list, tuple)
    is_nested = isinstance(first, (list, tuple)) and any(
        isinstance(child, containers) or type(child) in parsers for child in first
    )
    if is_nested or isinstance(first, Mapping):
        return map_children(functools.partial(_map_columns, function), first, *others)
    if not isinstance(first, containers) or getattr(first, "ndim", 1) == 0:
        raise Error(f"A batch_sampler or AsyncRebatched cannot regroup {first!r}, which has no rows.")
    return function(first, *others)


def _rows(piece: Any) -> int:
    lengths: set[int] = set()

    def note(column: Any) -> Any:
        lengths.add(len(column))
        return column

    _map_columns(note, piece)
    if len(lengths) != 1:
        raise Error(f"DataLoaderMode.AsyncRebatched needs one number of rows in a batch, but found {sorted(lengths)}.")
    return lengths.pop()


def _join(*columns: Any) -> Any:
    if isinstance(columns[0], torch.Tensor):
        shapes = sorted({tuple(column.shape[1:]) for column in columns})
        if len(shapes) > 1:
            raise Error(f"Batches that are collated apart must have rows of one shape to be joined, not {shapes}.")
        return torch.cat(columns)
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return type(columns[0])(entry for column in columns for entry in column)
