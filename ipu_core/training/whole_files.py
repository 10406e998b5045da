"""One file of tensors from the processes of a pipeline, each of which holds only its own stages' share."""

from __future__ import annotations

from typing import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ipu_core import backend, processes
from ipu_core.runs.tensor_files import in_pieces


def whole_file(own: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """For the first process to write, while the others `contribute`. It fetches one tensor at a time."""
    stages = processes.across_stages()
    if stages.size == 1:
        yield from in_pieces(own)
        return
    held = {name: (str(each.dtype), each.shape) for name, each in own.items() if not backend.is_absent(each)}
    outlines: dict[str, Tensor] = {}
    holders: dict[str, int] = {}  # Where several hold a tensor, their copies are equal.
    for holder, entries in enumerate(stages.gather_json(held)):
        for name in (name for name in entries if name not in holders):
            dtype, shape = getattr(torch, entries[name][0].rpartition(".")[2]), entries[name][1]
            holders[name], outlines[name] = holder, torch.empty(shape, dtype=dtype, device="meta")
    takes_part = processes.across_replicas().rank == 0

    def fetch(name: str) -> Tensor:
        holder, tensor = holders[name], None
        if takes_part and stages.rank == holder:
            tensor = own[name]
        elif processes.is_first():
            tensor = torch.empty_like(outlines[name], device="cpu")
        if holder:
            stages.hand_over_(tensor, holder, 0)
        return torch.empty(0) if tensor is None else tensor

    yield from in_pieces(outlines, fetch)


def contribute(own: Callable[[], Mapping[str, Tensor]]) -> None:
    """In any process but the first, while that writes a `whole_file`."""
    for _ in whole_file(own()) if processes.across_stages().size > 1 else ():
        pass
