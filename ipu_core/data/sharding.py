"""Sharing rows out among the processes that share a run's replicas, and joining their results and state."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ipu_core import processes
from ipu_core.data.order import StreamRows


def own_rows(rows: np.ndarray | StreamRows, run: int) -> Any:
    """The processes take turns at `run` rows, as the replicas of one process would."""
    group = processes.across_replicas()
    if isinstance(rows, StreamRows):
        return rows.share(run, group.rank, group.size)
    return rows.reshape(-1, group.size, run)[:, group.rank].ravel()


def all_rows(values: np.ndarray, run: int) -> np.ndarray:
    """From a value for each of `own_rows`, one for each of all the rows."""
    group = processes.across_replicas()
    if group.size == 1:
        return values
    gathered = group.gather(torch.tensor(values)).numpy()
    turns = gathered.reshape(group.size, -1, run, *values.shape[1:]).swapaxes(0, 1)
    return turns.reshape(-1, *values.shape[1:])


def merged_state(own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Process 0's state, with the entries that only another has, which are those of its replicas."""
    group, merged = processes.across_replicas(), dict(own)
    if group.size > 1:
        firsts = set(group.gather_json(list(own))[0])
        for content in group.gather_bytes(safetensors.torch.save({key: own[key] for key in own if key not in firsts})):
            merged.update(safetensors.torch.load(content))
    return merged
