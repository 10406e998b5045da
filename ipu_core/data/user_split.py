"""From the samples of one of a user's Datasets to batches that an IPU takes."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.data import IterableDataset, default_collate
from tqdm import tqdm

from ipu_core.config import InputError
from ipu_core.interfaces import Draw

from .fingerprint import spread_digest
from .generators import seed_all
from .sampled import Sampled
from .stream import Stream
from .user_loaders import Parts

_QUIET_SECONDS = 2
_BATCHES_TRIED = 4


class UserSplit:
    """With a sampler, a row is a place in the epoch's indices. Whatever is random follows from the row and the draw."""

    def __init__(self, parts: Parts, name: str, micro_batch: int, seed: int) -> None:
        dataset, needed = parts.dataset, ("__getitem__", *(["__len__"] if parts.sampler is None else []))
        is_stream = isinstance(dataset, IterableDataset)
        if not is_stream and not all(hasattr(dataset, method) for method in needed):
            raise InputError(
                f"The {name} data must have __len__ and __getitem__, or be an IterableDataset, "
                f"but is a {type(dataset).__name__}."
            )
        self.dataset, self.name, self.collate, self.shuffles = dataset, name, parts.collate, parts.shuffles
        self.stream = Stream(dataset, name, seed, _BATCHES_TRIED * micro_batch) if is_stream else None
        self.sampled = None if parts.sampler is None else Sampled(parts.sampler, seed, name)
        if not len(self):
            raise InputError(f"The {name} data has no samples.")
        self.at_once = micro_batch if self.collate else 1  # How many samples are collated together.
        self.class_count: int | None = None  # A classifier sets it, to have the labels checked.
        self._stacks_lists = False
        self._read_first()

    def __len__(self) -> int:
        return len(next(each for each in (self.stream, self.sampled, self.dataset) if each is not None))

    def stack_lists_of_numbers(self) -> None:
        """For samples of (dict, label): a list in the dict, such as a tokeniser's ids, becomes one tensor."""
        has_dict = isinstance(self.first, tuple) and isinstance(self.first[0], dict)
        if has_dict and not self._stacks_lists and not self.collate:
            self._stacks_lists = True
            self._read_first()

    def batch(self, rows: Sequence[int], draw: Draw | None) -> Any:
        pieces = [rows[start : start + self.at_once] for start in range(0, len(rows), self.at_once)]
        return _join(self.first, [self._checked(piece, draw) for piece in pieces])

    def check(self, is_whole: bool) -> None:
        """Read every batch, or only the first few."""
        rows = range(len(self) if is_whole else min(len(self), _BATCHES_TRIED * self.at_once))
        for start in tqdm(rows[:: self.at_once], f"Checking the {self.name} data", delay=_QUIET_SECONDS, leave=False):
            self._checked(rows[start : start + self.at_once], draw=None)

    @functools.cached_property
    def fingerprint(self) -> str:
        if self.stream is not None:
            return self.stream.fingerprint
        sample_bytes = sum(each.numel() * each.element_size() for each in tree_flatten(self.first)[0])
        return spread_digest(self.dataset, lambda row: self._index(row, None), len(self), sample_bytes)

    def _index(self, row: int, draw: Draw | None) -> Any:
        """What the Dataset is asked for."""
        return row if self.sampled is None else self.sampled.indices(draw[1] if draw else 0)[row]

    def _read_first(self) -> None:
        first = self._collated(range(min(self.at_once, len(self))), draw=None)
        self.first = tree_map(lambda each: each[:1], first)
        self._layout = _layout(first)

    def _checked(self, rows: Sequence[int], draw: Draw | None) -> Any:
        piece = self._collated(rows, draw)
        if _layout(piece) != self._layout:
            first, remedy = (
                ("those of the first batch are", 'have collate_fn pad to a fixed length, as padding="max_length" does')
                if self.collate
                else ("sample 0 is", "pad or crop in __getitem__")
            )
            raise InputError(
                f"{self._named(rows, draw)} is {_layout(piece)}, but {first} {self._layout}. "
                f"An IPU compiles for one shape and type, so {remedy}."
            )
        if self.class_count is not None:
            for row, label in zip(rows, piece[1].flatten().tolist()):
                if not 0 <= label < self.class_count:
                    raise InputError(
                        f"Sample {self._index(row, draw)} of the {self.name} data has the label {int(label)}, but the "
                        f"classes are 0 to {self.class_count - 1}."
                    )
        return piece

    def _sample(self, row: int, draw: Draw | None) -> Any:
        if self.stream is not None:
            return self.stream[row]
        index = self._index(row, draw)  # First, since a sampler draws too.
        seed_all([row, 0] if draw is None else [row, 1, *draw])
        return self.dataset[index]

    def _collated(self, rows: Sequence[int], draw: Draw | None) -> Any:
        samples = [self._sample(row, draw) for row in rows]
        if self.collate:
            seed_all([rows[0] % 2**32, 2, *(draw or ())])
            made = self.collate(samples)
        try:
            if self._stacks_lists:
                inputs, *rest = samples[0]
                samples = [({key: np.array(x) if isinstance(x, list) else x for key, x in inputs.items()}, *rest)]
            piece = _tensors_only(made if self.collate else default_collate(samples))
        except TypeError as error:
            raise InputError(
                f"{self._named(rows, draw)} holds more than tensors, arrays and numbers, which are all that an IPU "
                f"takes: {error}"
            ) from error
        for each in tree_flatten(piece)[0] if self.collate else ():
            if each.shape[:1] != (len(rows),):
                raise InputError(
                    f"The {self.name} data's collate_fn made a tensor of shape {list(each.shape)} from {len(rows)} "
                    "samples. Batches are joined and split along dimension 0, so each tensor needs a row for each "
                    "sample there, as batch_first=True gives."
                )
        return piece

    def _named(self, rows: Sequence[int], draw: Draw | None) -> str:
        sample = f"{self._index(rows[0], draw)} of the {self.name} data"
        return (
            f"Each row that collate_fn made of the batch with sample {sample}" if self.collate else f"Sample {sample}"
        )


def _rebuilt(like: Any, children: Any) -> Any:
    return type(like)(*children) if hasattr(like, "_fields") else tuple(children)


def _tensors_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _tensors_only(child) for name, child in value.items()}
    if isinstance(value, (list, tuple)):
        return _rebuilt(value, map(_tensors_only, value))
    if isinstance(value, np.ndarray):
        value = torch.as_tensor(value.copy())
    if not isinstance(value, Tensor):
        raise TypeError(f"found {type(value).__name__}")
    return value.float() if value.dtype == torch.float64 else value  # An IPU has no float64.


def _layout(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: _layout(child) for name, child in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_layout, batch))
    return f"{str(batch.dtype).partition('.')[2]}{list(batch.shape[1:])}"


def _join(like: Any, pieces: Sequence[Any]) -> Any:
    """In the order of `like`, since a sample may list a dict's keys in its own."""
    if isinstance(like, dict):
        return {name: _join(child, [piece[name] for piece in pieces]) for name, child in like.items()}
    if isinstance(like, tuple):
        return _rebuilt(like, map(_join, like, zip(*pieces)))
    return torch.cat(list(pieces))
