"""Strict mode's check that an infeed's dataset never waits for a later call.

The SDK reads an infeed ahead on a thread, and a call ends only when that thread has finished its read. Outside strict
mode we add no read-ahead, since that would change what a dataset of changing Python state gives.
"""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any, Callable

import tensorflow as tf

from ipu_core.portable import strict

PATIENCE_SECONDS = 30.0


class ReadAhead:
    """`dataset` has the elements of the given one, and reads one ahead of its user."""

    def __init__(self, dataset: Any) -> None:
        # The dataset's functions must not refer to this object, or only the cycle collector could free the iterator.
        self._progress = progress = _Progress()
        end = _noting(tf.data.Dataset.range(1), progress.note_end).flat_map(_as_written(lambda _: dataset.take(0)))
        ahead = _noting(dataset, progress.note_read).concatenate(end).prefetch(1)
        options = tf.data.Options()
        # `wait` may hold the usual pool's only thread. Reads that wait hold threads too, and one must be left over.
        options.threading.private_threadpool_size = (os.cpu_count() or 1) + 2
        self.dataset = _noting(ahead, progress.note_taken).with_options(options)

    def restart(self) -> None:
        self._progress.restart()

    def wait(self, iterator: Any) -> None:
        """Returns once the next element has been read, or the dataset has ended."""
        if not self._progress.wait_until_ahead():
            # Freeing the iterator would join its blocked thread, even at exit, so it is leaked.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(iterator))
            message = (
                f"An infeed's dataset gave no further element within {PATIENCE_SECONDS:g} s of the end of a call. The "
                "SDK reads ahead, and a call would wait for that for ever. Use a dataset that ends, or that never "
                "waits for a later call."
            )
            strict.breach("tensorflow infeed that waits", RuntimeError(message))


class _Progress:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.restart()

    def restart(self) -> None:
        self._read, self._taken, self._has_ended = 0, 0, False

    def note_read(self) -> bool:
        with self._changed:
            self._read += 1
            self._changed.notify_all()
        return True

    def note_end(self) -> bool:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
        return True

    def note_taken(self) -> bool:
        self._taken += 1
        return True

    def wait_until_ahead(self) -> bool:
        with self._changed:
            # The thread starts only when the first element is taken.
            return self._changed.wait_for(
                lambda: self._has_ended or self._read > self._taken or not self._taken, PATIENCE_SECONDS
            )


def _noting(dataset: Any, note: Callable[[], bool]) -> Any:
    return dataset.filter(_as_written(lambda *_: tf.ensure_shape(tf.numpy_function(note, [], tf.bool), [])))


def _as_written(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(function)
