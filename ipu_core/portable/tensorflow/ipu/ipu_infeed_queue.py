"""Feeding a device loop from a `tf.data.Dataset`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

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
        with tf.init_scope():
            self._is_eager = tf.executing_eagerly()
            self._iterator = iter(dataset) if self._is_eager else tf.compat.v1.data.make_initializable_iterator(dataset)

    @property
    def initializer(self) -> Any:
        """In a version 1 graph, the operation to run before the loop. Otherwise the queue is ready as it is made."""
        if self._is_eager:
            return None
        if self._initializer_taken:
            raise ValueError("The infeed's initializer has already been taken. Keep it, and run it once.")
        self._initializer_taken = True
        return self._iterator.initializer

    @property
    def deleter(self) -> Any:
        """Drops the dataset, and any thread that reads it. In a version 1 graph, the operation that does."""
        resource = self._iterator._iterator_resource
        if self._is_eager:
            empty = tf.data.Dataset.from_tensors(tuple(tf.zeros(each.shape, each.dtype) for each in self._specs))
            return tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(empty.take(0)), iterator=resource)
        return tf.raw_ops.DestroyResourceOp(resource=resource)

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
        return self._iterator.get_next()
