"""Collectives from torch.distributed: gloo, and NCCL for tensors on GPUs."""

from __future__ import annotations

import contextlib
import datetime
import os
import socket
from typing import Any, Iterator

import torch
from torch import Tensor
from torch import distributed as dist

from . import meeting
from .group import Pending, Several
from .launch import Launch, LaunchError

WITHOUT_LIMIT = datetime.timedelta(days=20)  # Its milliseconds must fit 31 bits.
_MOMENT = datetime.timedelta(seconds=0.25)
_CPU = torch.device("cpu")


class TorchGroup(Several):
    library = "torch"

    def __init__(self, launch: Launch) -> None:
        self._owns_default = not dist.is_initialized()  # A script may have made its own.
        self._nccl: Any = None
        self._subgroups: list[TorchGroup] = []
        # Left to itself, gloo listens wherever the host's name leads, which the others often cannot reach.
        interface = meeting.interface_with(meeting.own_address(launch))
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        with starting_patient_threads():
            if self._owns_default:
                _meet(launch)
            # Not the default group, whose threads we could not end: torch's modules keep it in default arguments.
            self._gloo: Any = dist.new_group(backend="gloo", timeout=WITHOUT_LIMIT)
        super().__init__(launch)

    def can_use_nccl(self, device: torch.device) -> bool:
        """NCCL refuses two processes on one GPU. gloo takes their tensors too, through the host."""
        properties = torch.cuda.get_device_properties(device)
        gpus = self.gather_json(f"{socket.gethostname()} {getattr(properties, 'uuid', device)}")
        return dist.is_nccl_available() and len(set(gpus)) == self.size

    def _in_launch(self, rank: int) -> int:
        return rank

    def _start_sum(self, flat: Tensor, number: int) -> Pending:
        return _pending(dist.all_reduce(flat, group=self._group_for(flat), async_op=True), flat)

    def _start_broadcast(self, flat: Tensor, root: int, number: int) -> Pending:
        return _pending(dist.broadcast(flat, self._in_launch(root), self._group_for(flat), async_op=True), flat)

    def _start_gather(self, flat: Tensor) -> Pending:
        rows = flat.new_empty(self.size, len(flat))
        return _pending(dist.all_gather(list(rows), flat, group=self._gloo, async_op=True), rows)

    def _shut_down(self) -> None:
        """A gloo thread that frees a tensor while Python exits aborts the process, so they must end now.

        They end only with the last reference to their group, so nothing else may keep one. That last one must be the
        backend's: torch 2.0 frees a group with the GIL held, and would wait for ever for a thread that needs it.
        """
        backends = []
        for each in (*self._subgroups, self):
            backends.append(each._gloo._get_backend(_CPU))
            with contextlib.suppress(RuntimeError, ValueError):  # A script may have destroyed all groups.
                dist.destroy_process_group(each._gloo)
            del each._gloo
        if self._owns_default and dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # A script may have made another, without gloo.
                backends.append(dist.distributed_c10d._get_default_group()._get_backend(_CPU))
            dist.destroy_process_group()
        backends.clear()

    def _group_for(self, tensor: Tensor) -> Any:
        if not tensor.is_cuda:
            return self._gloo
        if self._nccl is None:
            self._nccl = self.can_use_nccl(tensor.device) and dist.new_group(backend="nccl", timeout=WITHOUT_LIMIT)
        return self._nccl or self._gloo


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads started here do not pre-empt others when they wake.

    With no core to spare, gloo's polling thread would pre-empt the one whose lock it needs, and spin for milliseconds.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy, and a sandbox may refuse it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _pending(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor | None:
        if not result.is_cuda:  # There, waiting only orders the streams, and a time limit would abort NCCL.
            try:
                work.wait(_MOMENT)
            except RuntimeError:
                if not work.is_completed():
                    return None
        work.wait()
        return result

    return wait


def _meet(launch: Launch) -> None:
    limit, host = datetime.timedelta(seconds=meeting.SECONDS_TO_MEET), meeting.first_host(launch)
    file = None if host else meeting.shared_file(launch)
    try:
        store: Any
        if host:
            serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            store = dist.TCPStore(*host, is_master=serves, timeout=limit, wait_for_workers=False)
        else:
            store = dist.FileStore(_fresh_path(str(file), launch), launch.size)
        store = dist.PrefixStore(f"ipu_core/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set(f"here/{launch.rank}", "")
        try:
            store.wait([f"here/{rank}" for rank in range(launch.size)], limit)
        finally:
            if file and launch.rank == 0:
                file.unlink(missing_ok=True)
        dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=WITHOUT_LIMIT)
    except (RuntimeError, TimeoutError) as error:
        place = "{}:{}".format(*host) if host else file
        cause = str(error).partition("\n")[0]
        raise LaunchError(
            f"Process {launch.rank} of {launch.size} did not meet the others at {place}: {cause}"
        ) from error


def _fresh_path(known: str, launch: Launch) -> str:
    """A store's file outlives killed processes. `_meet` removes this one once all have read it, for the next launch."""
    store = dist.FileStore(known, -1)  # With a count, torch removes it, except when two processes close it at once.
    if launch.rank == 0:
        store.set("path", f"{known}.{os.urandom(8).hex()}")
    store.wait(["path"], datetime.timedelta(seconds=meeting.SECONDS_TO_MEET))
    return store.get("path").decode()
