"""Feeding a device loop from a `tf.data.Dataset`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_core.portable import strict

from .._compiler.program import around_each_call
from .._read_ahead import ReadAhead
from .._system import system


def require_static_shapes(element_spec: Any) -> None:
    for spec in tf.nest.flatten(element_spec):
        if not spec.shape.is_fully_defined():
            raise ValueError(
                f"An infeed needs static shapes, but the dataset gives {spec.shape}. Batch it with drop_remainder=True."
            )


class IPUInfeedQueue:
    """Keeps its position between calls. Each replica takes its own element, and running out is an OutOfRangeError."""

    def __init__(
        self, dataset: Any, device_ordinal: int = 0, prefetch_depth: int | None = None, **hardware: Any
    ) -> None:
        known = ("prefetch_depth", "optimise_latency", "feed_name")
        system.record("IPUInfeedQueue", {"prefetch_depth": prefetch_depth, **hardware}, known)
        self._specs = tf.nest.flatten(dataset.element_spec)
        require_static_shapes(self._specs)
        if prefetch_depth is not None and not 1 <= prefetch_depth <= 255:
            raise ValueError(f"prefetch_depth must be from 1 to 255, not {prefetch_depth}.")
        self._dequeued = self._initializer_taken = False
        self._is_initialized = self._is_deleted = False  # In eager mode.
        with tf.init_scope():
            self._is_eager = tf.executing_eagerly()
            self._read_ahead = ReadAhead(dataset) if strict.is_on() else None
            self._dataset = self._read_ahead.dataset if self._read_ahead else dataset
            if self._is_eager:
                self._iterator = iter(self._dataset)
                self._empty = tf.data.Dataset.from_tensors(
                    tuple(tf.zeros(each.shape, each.dtype) for each in self._specs)
                ).take(0)
            else:
                self._iterator = tf.compat.v1.data.make_initializable_iterator(self._dataset)

    @property
    def initializer(self) -> Any:
        """In a version 1 graph, the operation to run before the loop. Otherwise reading this starts the queue."""
        if self._is_eager:
            if self._is_initialized:
                message = "The infeed has already been initialised. To start it again, read its `deleter` first."
                strict.breach("tensorflow infeed initialised twice", RuntimeError(message))
            if self._is_deleted:
                self._read_from(self._dataset)
            self._is_initialized, self._is_deleted = True, False
            return None
        if self._initializer_taken:
            raise ValueError("The infeed's initializer has already been taken. Keep it, and run it once.")
        self._initializer_taken = True
        return self._iterator.initializer

    @property
    def deleter(self) -> Any:
        """Drops the dataset, and any thread that reads it. In a version 1 graph, the operation that does."""
        if not self._is_eager:
            return tf.raw_ops.DestroyResourceOp(resource=self._iterator._iterator_resource)
        self._require_initialized()
        emptied = self._read_from(self._empty)
        if self._read_ahead:
            self._read_ahead.restart()
        self._is_initialized, self._is_deleted = False, True
        return emptied

    @property
    def dequeued(self) -> bool:
        return self._dequeued

    @property
    def number_of_tuple_elements(self) -> int:
        return len(self._specs)

    def get_next(self) -> None:
        raise ValueError("An infeed is read only by a loop. Pass it to loops.repeat() as infeed_queue.")

    def _dequeue(self) -> Any:
        self._dequeued = True
        # The graph captures only the iterator's handle, which does not keep the dataset's Python functions alive.
        tf.compat.v1.add_to_collection(("ipu_infeeds",), self)
        around_each_call(self._require_initialized, self._await_read_ahead if self._read_ahead else None)
        return self._iterator.get_next()

    def _read_from(self, dataset: Any) -> Any:
        variant = tf.data.experimental.to_variant(dataset)
        return tf.raw_ops.MakeIterator(dataset=variant, iterator=self._iterator._iterator_resource)

    def _require_initialized(self) -> None:
        if self._is_eager and not self._is_initialized:
            message = "The infeed has not been initialised. Read its `initializer` before you use it."
            strict.breach("tensorflow infeed not initialised", RuntimeError(message))

    def _await_read_ahead(self) -> None:
        if self._read_ahead:
            self._read_ahead.wait(self._iterator)
