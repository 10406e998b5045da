"""Loading batches ahead of their use, in a background process."""

from __future__ import annotations

import itertools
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

from .. import strict
from ._rebatching import Combined, Rebatched
from ._strict.loading import check_flat, check_pickles, pickling_problem
from .enums import SharingStrategy
from .poptorch_core import Error

_POLL_SECONDS = 0.5
_NOT_STARTED = "The AsynchronousDataAccessor's worker failed to start."


class _EndOfEpoch:
    pass


class _Failure(NamedTuple):
    trace: str
    error: bytes | None  # Pickled, if it can be.


class _Plan(NamedTuple):
    seed: int
    parent: int
    load_indefinitely: bool  # Go on to the next pass before it is asked for.
    early_preload: bool  # Go on from the first batch before the first pass is asked for.
    passes_before: int  # Those of earlier workers.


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
        rebatched_size: int | None = None,
    ) -> None:
        if buffer_size < 1:
            raise AssertionError(f"buffer_size must be at least 1, not {buffer_size}")
        if rebatched_size is not None and rebatched_size < 2:
            raise AssertionError(f"rebatched_size must be None or greater than 1, not {rebatched_size}")
        _check_loader(dataset, rebatched_size)
        if SharingStrategy(sharing_strategy) is not SharingStrategy.Fork:
            check_pickles(dataset)
        self.rebatched_size = rebatched_size
        self._dataset: Any = dataset
        self._source = Rebatched(dataset, rebatched_size, drop_last=True) if rebatched_size else dataset
        self._settings = buffer_size, load_indefinitely, early_preload
        self._passes = 0  # How many have begun.
        self._within_epoch = False
        self._batches: Iterator[Any] | None = None
        # The worker's seed is drawn from torch's generator, which must not move until loading is asked for: a
        # model that is built after its loader would start from other weights.
        self._owes_a_draw = not early_preload
        with torch.random.fork_rng(devices=[], enabled=self._owes_a_draw):
            self._worker: _Worker | None = _Worker(self._source, *self._settings, passes_before=0)
        try:  # As in the SDK, a dataset that cannot be read fails here.
            first = self._worker.peek()
            if isinstance(first, _EndOfEpoch):
                strict.breach("empty dataset", Error(f"{_NOT_STARTED} The dataset is empty."))
            else:
                check_flat(first)
        except BaseException:
            self.terminate()
            raise

    def __len__(self) -> int:
        if self.rebatched_size:
            return len(self._dataset) * self._dataset.batch_size // self.rebatched_size
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        self._batches = None
        return self._one_pass()

    def __next__(self) -> Any:
        """The SDK's accessor is its own iterator."""
        self._batches = self._batches or self._one_pass()
        return next(self._batches)

    def terminate(self) -> None:
        """Stop the background process. Another pass starts a new one."""
        if self._worker:
            self._worker.stop()
        self._worker, self._within_epoch = None, False

    def _one_pass(self) -> Iterator[Any]:
        if self._within_epoch:  # The last pass was abandoned, and the queue holds the rest of it.
            self.terminate()
        if self._owes_a_draw and self._worker:
            _new_seed()
        self._owes_a_draw = False
        worker = self._worker = self._worker or _Worker(self._source, *self._settings, passes_before=self._passes)
        worker.passes_asked_for.release()
        self._passes += 1
        self._within_epoch = True
        try:
            while not isinstance(item := worker.get(), _EndOfEpoch):
                check_flat(item)
                yield list(item) if type(item) is tuple else item
        except Error:
            self.terminate()
            raise
        self._within_epoch = False


def _new_seed() -> int:
    return int(torch.randint(2**62, ()))


def _check_loader(loader: Any, rebatched_size: int | None) -> None:
    """The SDK's rules for a `poptorch.DataLoader` that is given to an accessor."""
    if getattr(loader, "_accessor", None) is not None:
        problem = "This DataLoader already uses an AsynchronousDataAccessor. Use it alone, or in DataLoaderMode.Sync."
        strict.breach("two accessors", Error(problem))
    is_batched = (getattr(loader, "combinedBatchSize", None) or 1) > 1 and loader.batch_size is not None
    if is_batched and not loader.drop_last and rebatched_size is None:
        problem = "An AsynchronousDataAccessor takes a DataLoader with drop_last=False only if given a rebatched_size."
        strict.breach("short batch in an accessor", AssertionError(problem))


class _Worker:
    def __init__(
        self, dataset: Any, buffer_size: int, load_indefinitely: bool, early_preload: bool, passes_before: int
    ) -> None:
        context = multiprocessing.get_context("fork")
        self._queue = context.Queue(buffer_size)
        self._peeked: list[Any] = []
        self._has_started = False
        self.passes_asked_for = context.Semaphore(0)
        plan = _Plan(_new_seed(), os.getpid(), load_indefinitely, early_preload, passes_before)
        # Not a daemon, since those cannot have the loader's own workers as children.
        self._process = context.Process(target=_produce, args=(dataset, self._queue, self.passes_asked_for, plan))
        # Runs on collection too, and at exit before multiprocessing waits for its children. It is set first, so
        # that a Ctrl-C just after the fork cannot leave that wait without an end.
        self.stop = multiprocessing.util.Finalize(self, _stop, args=(self._process,), exitpriority=0)
        self._process.start()

    def peek(self) -> Any:
        self._peeked = [self.get()]
        return self._peeked[0]

    def get(self) -> Any:
        if self._peeked:
            return self._peeked.pop()
        start = "" if self._has_started else f"{_NOT_STARTED} "
        self._has_started = True
        while True:
            try:
                item = self._queue.get(timeout=_POLL_SECONDS)
            except (queue.Empty, OSError, EOFError):
                if self._process.is_alive():
                    continue
                raise Error(f"{start}The data loading process died with exit code {self._process.exitcode}.") from None
            if isinstance(item, _Failure):
                raise Error(f"{start}The data loading process failed:\n{item.trace}") from _unpickled(item.error)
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


def _produce(dataset: Iterable[Any], batches: Any, passes_asked_for: Any, plan: _Plan) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, _exit)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    torch.manual_seed(plan.seed)
    batches.cancel_join_thread()

    def while_parent_lives(attempt: Any) -> None:
        while not attempt():
            if os.getppid() != plan.parent:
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

    def wait_to_be_asked() -> None:
        while_parent_lives(lambda: passes_asked_for.acquire(timeout=_POLL_SECONDS))

    try:
        _skip_passes(dataset, plan.passes_before)
        first_pass = itertools.chain(dataset, [_EndOfEpoch()])
        for item in first_pass if plan.early_preload else itertools.islice(first_pass, 1):
            send(item)
        wait_to_be_asked()
        for item in first_pass:
            send(item)
        while True:
            if not plan.load_indefinitely:
                wait_to_be_asked()
            for batch in dataset:
                send(batch)
            send(_EndOfEpoch())
    except Exception as error:
        send(_Failure(traceback.format_exc(), None if pickling_problem(error) else pickle.dumps(error)))
        while_parent_lives(lambda: time.sleep(_POLL_SECONDS))  # Earlier batches live in this process.


def _skip_passes(dataset: Any, count: int) -> None:
    """A fork has the sampler as it was before any pass, and would repeat the first one's order."""
    if isinstance(dataset, (Combined, Rebatched)):
        _skip_passes(dataset.pieces, count)
    elif isinstance(dataset, torch.utils.data.DataLoader):
        source = getattr(dataset, "_source", None)  # One of ours may iterate another.
        if source is not None:
            return _skip_passes(source, count)
        for _ in range(count):
            next(iter(dataset._index_sampler), None)


def _exit(*_: object) -> None:
    raise SystemExit  # Unwinding lets the loader stop its own workers.
