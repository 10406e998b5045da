"""The TensorFlow trainer's infeed, which takes one pass over the data after another."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Any, Generator, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_core import backend

Rows = Sequence[np.ndarray]  # One call's: an array for each spec, with a row for each micro batch.


class Feed:
    """The SDK reads an infeed ahead on a thread, and a call ends only when that read has.

    So the dataset must never wait for a later call. If it is asked early, it loads that call's rows itself.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._pass = _Pass(specs)
        self.queue = backend.tensorflow_ipu().ipu_infeed_queue.IPUInfeedQueue(_dataset(self._pass, specs))
        _ = self.queue.initializer
        self._needs_restart = False

    def serve(self, calls: Iterator[Rows]) -> Generator[None, None, None]:
        """Yields once for each call, when its rows are loaded. Run the program once each time."""
        # Strict mode takes a very slow read for a hang, so there the next call's rows are loaded beforehand.
        ahead = int(backend.strict.is_on())
        if self._needs_restart:  # It has ended, or holds rows of an unfinished pass. A restart takes milliseconds.
            _ = self.queue.deleter, self.queue.initializer
        self._pass.start(calls)
        self._needs_restart = True
        try:
            number = 0
            while self._pass.has_call(number, ahead):
                yield
                number += 1
            self._needs_restart = self._pass.has_ended
        finally:
            self._pass.start(iter(()))

    def close(self) -> None:
        _ = self.queue.deleter


class _Pass:
    """The trainer's thread and the infeed's share this, and whichever first needs a call's rows loads them."""

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._no_rows = [np.zeros((0, *spec.shape), spec.dtype.as_numpy_dtype) for spec in specs]
        self._lock = threading.Lock()
        self.start(iter(()))

    def start(self, calls: Iterator[Rows]) -> None:
        with self._lock:
            self._calls = calls
            self._loaded = 0
            self.has_ended = False
            self._unread: collections.deque[Rows] = collections.deque()
            self._error: Exception | None = None

    def has_call(self, number: int, ahead: int) -> bool:
        """For the trainer, which hears of an error in loading once it needs the rows that failed."""
        with self._lock:
            self._load(number + 1 + ahead)
            if self._loaded <= number and self._error:
                raise self._error
            return self._loaded > number

    def read(self) -> Rows:
        """For the infeed. No rows mean the end, also after an error, since the SDK aborts if a dataset fails."""
        with self._lock:
            if not self._unread:
                self._load(self._loaded + 1)
            self.has_ended = not self._unread
            return self._no_rows if self.has_ended else self._unread.popleft()

    def _load(self, count: int) -> None:
        try:
            with contextlib.suppress(StopIteration):
                while self._loaded < count and not self._error:
                    self._unread.append(next(self._calls))
                    self._loaded += 1
        except Exception as error:
            self._error = error


def _dataset(source: _Pass, specs: Sequence[tf.TensorSpec]) -> Any:
    """`from_generator` would cost several times as much."""

    def read(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tensors = tf.numpy_function(source.read, [], [spec.dtype for spec in specs])
        return tuple(tf.ensure_shape(tensor, (None, *spec.shape)) for tensor, spec in zip(tensors, specs))

    def has_rows(first: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        return tf.shape(first)[0] > 0

    options = tf.data.Options()
    if hasattr(options, "autotune"):
        options.autotune.enabled = False  # It would add a thread that waits, in a pool that may have only one.
    as_written = tf.autograph.experimental.do_not_convert
    calls = tf.data.Dataset.from_tensors(0).repeat().map(as_written(read)).take_while(as_written(has_rows))
    return calls.unbatch().with_options(options)
