"""Some of a launch's processes: those that hold one pipeline's stages, or the same stage of every pipeline."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any, Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from .torch_group import WITHOUT_LIMIT, TorchGroup, starting_patient_threads

_UNUSED_TAG = 1
_AT_ONCE = datetime.timedelta(milliseconds=1)


class Subgroup(TorchGroup):
    """`rank` and `size` count its members. It fails and leaves with the whole launch."""

    def __init__(self, whole: TorchGroup, division: Sequence[range], device: torch.device) -> None:
        """Every process must come here, with the same `division` of all the ranks."""
        (self._members,) = (members for members in division if whole.rank in members)
        self.rank, self.size = self._members.index(whole.rank), len(self._members)
        self.launch, self._lifeline = whole.launch, whole._lifeline
        self.hosts = [whole.hosts[member] for member in self._members]
        with starting_patient_threads():
            self._gloo = self._own_group(division, "gloo")
        self._nccl = device.type == "cuda" and whole.can_use_nccl(device) and self._own_group(division, "nccl")
        self.link = device if self._nccl else torch.device("cpu")  # Where a tensor must be for one process to send it.
        whole._subgroups.append(self)
        assert self._lifeline
        self._lifeline.wakers.append(self._break_off_waits)

    @property
    def torch_group(self) -> Any:
        """That for tensors on `link`. Ask each time: see `_shut_down`."""
        return self._nccl or self._gloo

    def hand_over_(self, tensor: Tensor | None, sender: int, receiver: int) -> None:
        with self.communicating(f"a transfer from process {sender} to process {receiver} of a pipeline"):
            if tensor is None or not tensor.numel():
                return
            moved = tensor.detach().to(self.link if tensor.is_cuda else tensor.device).contiguous()
            if self.rank == sender:
                dist.send(moved, self._members[receiver], self._group_for(moved))
            else:
                dist.recv(moved, self._members[sender], self._group_for(moved))
                tensor.detach().copy_(moved)

    def _in_launch(self, rank: int) -> int:
        return self._members[rank]

    def _own_group(self, division: Sequence[range], backend: str) -> Any:
        groups = [dist.new_group(list(members), WITHOUT_LIMIT, backend) for members in division]
        return groups[division.index(self._members)]

    def _break_off_waits(self) -> None:
        """A wait for one process cannot be polled, and gloo has no abort. But a timeout closes all its connections."""
        if self._nccl:
            self._nccl.abort()
        for member in (each for each in self._members if each != self.launch.rank):
            with contextlib.suppress(RuntimeError):
                work: Any = dist.irecv(torch.zeros(1), member, self._gloo, _UNUSED_TAG)
                work.wait(_AT_ONCE)
