"""What the SDK's asynchronous loader needs of a dataset and its batches."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import strict
from .._nested import parsers
from ..poptorch_core import Error

NOT_PICKLED = "dataset that does not pickle"


class _Trial(pickle.Pickler):
    """Finds what cannot be pickled, without copying the arrays that can."""

    def persistent_id(self, value: Any) -> str | None:
        is_array = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
        is_shared = type(value).__module__.startswith("multiprocessing.")  # These pickle only as a process starts.
        # Our loader adds a generator, which torch 2.0 cannot pickle and the SDK's loader does without.
        return "left out" if is_array or is_shared or isinstance(value, torch.Generator) else None


def pickling_problem(value: Any) -> str | None:
    try:
        _Trial(io.BytesIO(), protocol=4).dump(value)
    except Exception as error:  # A class's own __reduce__ may raise anything.
        return f"{type(error).__name__}: {error}"
    return None


def check_pickles(dataset: Any) -> None:
    problem = pickling_problem(dataset)
    if problem:
        strict.breach(
            NOT_PICKLED,
            Error(f"An asynchronous loader pickles its dataset for a new process, and cannot. {problem}"),
        )


def check_flat(batch: Any) -> None:
    if isinstance(batch, Tensor) or type(batch) in parsers:
        return
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, (list, tuple)) else [batch]
    for part in parts:
        if not isinstance(part, Tensor):
            problem = f"needs each batch to be a flat container of tensors, but one holds a {type(part).__name__}"
            strict.breach("nested batch", Error(f"An asynchronous loader {problem}."))
