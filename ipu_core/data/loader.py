"""Feeding chosen rows of a split to a PopTorch model."""

from __future__ import annotations

from typing import Any, Callable, Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_core import backend

from .images.dataset import Split


class _Rows(torch.utils.data.Dataset):
    def __init__(self, split: Split) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, rows: Any) -> tuple[Tensor, Tensor]:
        return torch.tensor(self._split.images[rows]), torch.tensor(self._split.labels[rows], dtype=torch.int64)

    def __getitems__(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A whole batch in one gather, where the loader would fetch and stack sample by sample."""
        return self[rows]


def _collate(batch: Any) -> Any:
    # A list of samples comes only from a loader that hides `__getitems__` behind a wrapper.
    return batch if isinstance(batch, tuple) else torch.utils.data.default_collate(batch)


def gathering_loader(split: Split, rows: np.ndarray, options: Any, micro_batch: int, asynchronous: bool) -> Any:
    return rows_loader(_Rows(split), _collate, rows, options, micro_batch, asynchronous)


def rows_loader(
    dataset: Any, collate: Callable[[Any], Any], rows: np.ndarray, options: Any, micro_batch: int, asynchronous: bool
) -> Any:
    """A PopTorch loader for one pass over those rows of the dataset."""
    poptorch = backend.poptorch()
    return poptorch.DataLoader(
        options,
        dataset,
        batch_size=micro_batch,
        sampler=rows.tolist(),
        collate_fn=collate,
        auto_distributed_partitioning=False,
        mode=poptorch.DataLoaderMode.Async if asynchronous else poptorch.DataLoaderMode.Sync,
        async_options={"load_indefinitely": False} if asynchronous else None,
    )


class _Stream(torch.utils.data.Dataset):
    """Whole batches by their number. Read in order, they come from one generator, whose workers keep ahead."""

    def __init__(self, start_at: Callable[[int, int], Generator[Any, None, None]], rows: int, size: int) -> None:
        self._start_at, self._size, self._length = start_at, size, rows // size
        self._batches = start_at(0, size)
        self._next: int | None = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        if number != self._next:
            self._batches.close()
            self._batches = self._start_at(number * self._size, self._size)
        self._next = None  # An error ends the generator.
        images, labels = next(self._batches)
        self._next = number + 1
        if self._next == self._length:
            self._batches.close()
        return torch.from_numpy(images), torch.from_numpy(labels)


def streaming_loader(
    start_at: Callable[[int, int], Generator[Any, None, None]], rows: int, options: Any, micro_batch: int
) -> Any:
    """`start_at(row, batch size)` gives the batches. It has its own processes, so PopTorch's is not needed."""
    size = micro_batch * options.device_iterations * options.Training.gradient_accumulation * options.replication_factor
    return backend.poptorch().DataLoader(
        options, _Stream(start_at, rows, size), batch_size=None, drop_last=False, auto_distributed_partitioning=False
    )
