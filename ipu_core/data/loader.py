"""Feeding chosen rows of any data to a PopTorch model."""

from __future__ import annotations

from typing import Any, Generator

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.interfaces import Data, Draw


def batches_for(
    options: Any, micro_batch: int, data: Data, split: str, rows: np.ndarray, draw: Draw | None, ahead: bool
) -> Generator[Any, None, None]:
    """One pass over `rows`, in batches of the size that a model with these options takes in a call.

    With `ahead`, they are loaded in other processes: the data's own workers, or else PopTorch's.
    """
    size = micro_batch * options.device_iterations * options.Training.gradient_accumulation * options.replication_factor
    with_workers = data.loading_ahead(draw) if ahead and draw else None
    if ahead and not with_workers:
        yield from _in_poptorchs_process(options, _FlatBatches(data, split, rows, size, draw))
    else:
        yield from _as_tensors((with_workers or data).batches(split, rows, size, draw))


def _as_tensors(batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    try:
        for batch in batches:
            yield tree_map(torch.as_tensor, batch)
    finally:
        batches.close()


class _FlatBatches(torch.utils.data.Dataset):
    """Whole batches by their number, each as a list of tensors, since the SDK's loader takes no nesting."""

    def __init__(self, data: Data, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> None:
        self.data, self.split, self.rows, self.size, self.draw = data, split, rows, size, draw

    def __len__(self) -> int:
        return len(self.rows) // self.size

    def __getitem__(self, number: int) -> list[Tensor]:
        rows = self.rows[number * self.size : (number + 1) * self.size]
        (batch,) = _as_tensors(self.data.batches(self.split, rows, self.size, self.draw))
        return tree_flatten(batch)[0]


def _in_poptorchs_process(options: Any, batches: _FlatBatches) -> Generator[Any, None, None]:
    poptorch, structure = backend.poptorch(), tree_flatten(batches.data.example(batches.split))[1]
    if not len(batches):  # The SDK refuses an empty dataset.
        return
    loader = None
    try:  # Making the loader reads the first batch.
        loader = poptorch.DataLoader(
            options,
            batches,
            batch_size=None,
            drop_last=False,
            auto_distributed_partitioning=False,
            mode=poptorch.DataLoaderMode.Async,
            async_options={"load_indefinitely": False},
        )
        for batch in loader:
            yield tree_unflatten(list(batch), structure)
    except poptorch.Error as error:
        if isinstance(error.__cause__, InputError):  # A sample was refused, which needs no traceback.
            raise error.__cause__ from None
        raise
    finally:
        if loader is not None:
            loader.terminate()
