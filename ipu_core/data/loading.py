"""Feeding chosen rows of a split to a PopTorch model."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_core import backend

from .images import Split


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


def loader(split: Split, rows: np.ndarray, options: Any, micro_batch: int, asynchronous: bool) -> Any:
    """A loader for one pass over `rows`."""
    poptorch = backend.poptorch()
    return poptorch.DataLoader(
        options,
        _Rows(split),
        batch_size=micro_batch,
        sampler=rows.tolist(),
        collate_fn=_collate,
        auto_distributed_partitioning=False,
        mode=poptorch.DataLoaderMode.Async if asynchronous else poptorch.DataLoaderMode.Sync,
        async_options={"load_indefinitely": False} if asynchronous else None,
    )
