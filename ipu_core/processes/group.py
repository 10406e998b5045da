"""The collectives that ipu-core uses. Every process must call the same ones, in the same order."""

from __future__ import annotations

import abc
import contextlib
import json
import os
import socket
import sys
import traceback
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from . import meeting
from .launch import Launch
from .lifeline import Failure, Lifeline, ProcessFailed, exit_now, uncaught_error

_BUCKET_BYTES = 1 << 24
_SECONDS_FOR_NEWS = 3.0

Pending = Callable[[], Any]  # Waits a moment for a collective. It gives the result, or None if there is none yet.


class Group:
    """This process alone. `Several` is the real thing."""

    library: str | None = None
    launch = Launch()
    rank = local_rank = 0
    size = local_size = 1
    hosts: Sequence[str] = ("",)  # Of each process.

    @property
    def failure(self) -> Failure | None:
        return None

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Add up each tensor over the processes, in place. All get the same bits."""

    def broadcast_(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Give each tensor its value in process `root`."""

    def hand_over_(self, tensor: Tensor | None, sender: int, receiver: int) -> None:
        """Copy a tensor from one process of a pipeline to another. The others give None."""
        raise NotImplementedError

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, on the CPU, along a new first dimension. They must have one shape."""
        return tensor.detach().to("cpu", copy=True)[None]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        lengths = self.gather(torch.tensor(len(content))).tolist()
        padded = torch.frombuffer(bytearray(content.ljust(max(1, *lengths))), dtype=torch.uint8)
        return [row[:length].numpy().tobytes() for row, length in zip(self.gather(padded), lengths)]

    def gather_json(self, value: Any) -> list[Any]:
        return [json.loads(each) for each in self.gather_bytes(json.dumps(value).encode())]

    def barrier(self) -> None:
        self.gather(torch.zeros(1))

    def fail(self, failure: Failure) -> Failure:
        """Stop the others. Returns the first failure, which may be another process's."""
        return failure

    def on_failure(self, action: Callable[[], None]) -> None:
        """Have `action` called, in another thread, when another process fails."""

    def leave(self, code: int) -> int:
        return code

    def close(self) -> None:
        """As the interpreter exits."""


class Several(Group, abc.ABC):
    """A library supplies three collectives on flat tensors. Once any process has failed, all raise `ProcessFailed`."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.rank, self.size = launch, launch.rank, launch.size
        self._process = os.getpid()
        self._lifeline: Lifeline | None = None
        self.hosts = self.gather_json(socket.gethostname())
        self.local_rank = self.hosts[: self.rank].count(self.hosts[self.rank])
        self.local_size = self.hosts.count(self.hosts[self.rank])
        address = meeting.own_address(launch)
        self._lifeline = Lifeline(launch, address, lambda value: self.gather_json(value)[0])

    @abc.abstractmethod
    def _start_sum(self, flat: Tensor, number: int) -> Pending:
        """In place. `number` tells apart those that are under way at once."""

    @abc.abstractmethod
    def _start_broadcast(self, flat: Tensor, root: int, number: int) -> Pending:
        """In place."""

    @abc.abstractmethod
    def _start_gather(self, flat: Tensor) -> Pending:
        """Its result has all the processes' elements, in order."""

    @abc.abstractmethod
    def _shut_down(self) -> None: ...

    @property
    def failure(self) -> Failure | None:
        return self._lifeline.failure if self._lifeline else None

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        self._in_buckets("a sum", tensors, self._start_sum)

    def broadcast_(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        def start(flat: Tensor, number: int) -> Pending:
            return self._start_broadcast(flat.view(torch.uint8), root, number)

        self._in_buckets(f"a broadcast from process {root}", tensors, start)

    def gather(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty(self.size, *tensor.shape, dtype=tensor.dtype)
        with self.communicating("a gather"):
            flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            # As bytes, since no library has every dtype.
            rows = self._wait(self._start_gather(flat.view(torch.uint8)))
        return rows.view(tensor.dtype).view(self.size, *tensor.shape)

    def fail(self, failure: Failure) -> Failure:
        return self._lifeline.fail(failure) if self._lifeline else failure

    def on_failure(self, action: Callable[[], None]) -> None:
        if self._lifeline:
            self._lifeline.on_failure = action

    def leave(self, code: int) -> int:
        lifeline = self._lifeline
        assert lifeline
        if self.rank:
            lifeline.await_first_process()
            if lifeline.first_code is not None:
                code = lifeline.first_code
            elif lifeline.failure:
                print(f"Error: {lifeline.failure.message}", file=sys.stderr)  # Process 0 could not say so.
                code = lifeline.failure.code
        lifeline.leave(code)
        if lifeline.failure:
            exit_now(code)
        return code

    def close(self) -> None:
        if os.getpid() != self._process or not self._lifeline:
            return
        error = uncaught_error()
        if error is not None:
            text = traceback.format_exception_only(type(error), error)[-1].strip()
            exit_now(self.fail(Failure(self.rank, f"Process {self.rank} of {self.size}: {text}")).code)
        self._lifeline.leave(self.failure.code if self.failure else 0)
        if self.failure:
            exit_now(self.failure.code)
        self._shut_down()

    def _in_buckets(self, kind: str, tensors: Iterable[Tensor], start: Callable[[Tensor, int], Pending]) -> None:
        """A collective costs a round trip however small it is, so small tensors travel together."""
        with self.communicating(kind), torch.no_grad():
            under_way = []
            for number, bucket in enumerate(_buckets(tensors)):
                is_flat = len(bucket) == 1 and bucket[0].stride() == (1,)
                flat = bucket[0] if is_flat else torch.cat([each.reshape(-1) for each in bucket])
                under_way.append((start(flat, number), flat, [] if is_flat else bucket))
            for pending, flat, bucket in under_way:
                self._wait(pending)
                for tensor, piece in zip(bucket, flat.split([each.numel() for each in bucket]) if bucket else ()):
                    tensor.copy_(piece.view(tensor.shape))

    def _wait(self, pending: Pending) -> Any:
        while (result := pending()) is None:
            if self.failure:
                raise ProcessFailed(self.failure)
        return result

    @contextlib.contextmanager
    def communicating(self, kind: str) -> Iterator[None]:
        """Every process must come here, in the same order. A library's error inside means that one is lost."""
        if self.failure:
            raise ProcessFailed(self.failure)
        if self._lifeline:
            self._lifeline.place = (self._lifeline.place[0] + 1, kind)
        try:
            yield
        except ProcessFailed:
            raise
        except RuntimeError as error:
            if self._lifeline:
                self._lifeline.await_failure(_SECONDS_FOR_NEWS)  # It names the cause, which the library cannot.
            rank, size = self.launch.rank, self.launch.size
            message = f"Process {rank} of {size} lost touch with the others. Has one ended early? {error}"
            raise ProcessFailed(self.fail(Failure(rank, message))) from None


def _buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in (each.detach() for each in tensors if each.numel()):
        kind, size = (tensor.dtype, tensor.device), tensor.numel() * tensor.element_size()
        bucket, filled = filling.get(kind, ([], _BUCKET_BYTES))
        if filled + size > _BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[kind] = bucket, filled + size
    return buckets
