"""Loading batches ahead of their use, in a background process."""

from __future__ import annotations

import multiprocessing
import multiprocessing.reduction
import multiprocessing.util
import os
import pickle
import queue
import signal
import time
import traceback
from typing import Any, Iterable, Iterator, NamedTuple

import torch
import torch.multiprocessing  # Lets tensors travel through shared memory.

from ._strict.loading import check_flat, check_pickles, pickling_problem
from .enums import SharingStrategy
from .poptorch_core import Error

_POLL_SECONDS = 0.5


class _EndOfEpoch:
    pass


class _Failure(NamedTuple):
    trace: str
    error: bytes | None  # Pickled, if it can be.


class AsynchronousDataAccessor:
    """Yields what `dataset` yields, which a forked process keeps up to `buffer_size` items ahead.

    `sharing_strategy` and `miss_sleep_time_in_ms` tune the SDK's ring buffer. Here a blocking queue does
    its job, and a batch is never overwritten.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
    ) -> None:
        if buffer_size < 1:
            raise AssertionError(f"buffer_size must be at least 1, not {buffer_size}")
        if SharingStrategy(sharing_strategy) is not SharingStrategy.Fork:
            check_pickles(dataset)
        self._dataset = dataset
        self._buffer_size = buffer_size
        self._load_indefinitely = load_indefinitely
        self._worker: _Worker | None = None
        self._within_epoch = False
        if early_preload:
            self._start()

    def __len__(self) -> int:
        return len(self._dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if self._within_epoch:  # The last pass was abandoned, and the queue holds the rest of it.
            self.terminate()
        if self._worker is None:
            worker = self._start()
        else:
            worker = self._worker
            if not self._load_indefinitely:
                worker.epochs_allowed.release()
        self._within_epoch = True
        try:
            while not isinstance(item := worker.get(), _EndOfEpoch):
                check_flat(item)
                yield item
        except Error:
            self.terminate()
            raise
        self._within_epoch = False

    def terminate(self) -> None:
        """Stop the background process. Another pass starts a new one."""
        if self._worker:
            self._worker.stop()
        self._worker, self._within_epoch = None, False

    def _start(self) -> _Worker:
        self._worker = _Worker(self._dataset, self._buffer_size, self._load_indefinitely)
        return self._worker


class _Worker:
    def __init__(self, dataset: Iterable[Any], buffer_size: int, load_indefinitely: bool) -> None:
        context = multiprocessing.get_context("fork")
        self._queue = context.Queue(buffer_size)
        self.epochs_allowed = context.Semaphore(1)
        gate = None if load_indefinitely else self.epochs_allowed
        seed = int(torch.randint(2**62, ()))
        # Not a daemon, since those cannot have the loader's own workers as children.
        self._process = context.Process(target=_produce, args=(dataset, self._queue, gate, seed, os.getpid()))
        # Runs on collection too, and at exit before multiprocessing waits for its children. It is set first, so
        # that a Ctrl-C just after the fork cannot leave that wait without an end.
        self.stop = multiprocessing.util.Finalize(self, _stop, args=(self._process,), exitpriority=0)
        self._process.start()

    def get(self) -> Any:
        while True:
            try:
                item = self._queue.get(timeout=_POLL_SECONDS)
            except (queue.Empty, OSError, EOFError):
                if self._process.is_alive():
                    continue
                raise Error(f"The data loading process died with exit code {self._process.exitcode}.") from None
            if isinstance(item, _Failure):
                raise Error(f"The data loading process failed:\n{item.trace}") from _unpickled(item.error)
            return pickle.loads(item)


def _unpickled(error: bytes | None) -> BaseException | None:
    try:
        return pickle.loads(error) if error else None
    except TypeError:  # Its class takes other arguments than it keeps. The traceback's text still tells of it.
        return None


def _stop(process: multiprocessing.process.BaseProcess) -> None:
    if process.pid is not None:
        process.terminate()
        process.join(timeout=5)
        process.kill()
        process.join()


def _produce(dataset: Iterable[Any], batches: Any, gate: Any, seed: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, _exit)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    torch.manual_seed(seed)
    batches.cancel_join_thread()

    def while_parent_lives(attempt: Any) -> None:
        while not attempt():
            if os.getppid() != parent:
                _exit()

    def offer(item: Any) -> bool:
        try:
            batches.put(item, timeout=_POLL_SECONDS)
        except queue.Full:
            return False
        return True

    def send(item: Any) -> None:
        # Pickled here, since the queue's own thread would swallow a failure.
        payload = item if isinstance(item, _Failure) else bytes(multiprocessing.reduction.ForkingPickler.dumps(item))
        while_parent_lives(lambda: offer(payload))

    try:
        while True:
            if gate:
                while_parent_lives(lambda: gate.acquire(timeout=_POLL_SECONDS))
            for batch in dataset:
                send(batch)
            send(_EndOfEpoch())
    except Exception as error:
        send(_Failure(traceback.format_exc(), None if pickling_problem(error) else pickle.dumps(error)))
        while_parent_lives(lambda: time.sleep(_POLL_SECONDS))  # Earlier batches live in this process.


def _exit(*_: object) -> None:
    raise SystemExit  # Unwinding lets the loader stop its own workers.
