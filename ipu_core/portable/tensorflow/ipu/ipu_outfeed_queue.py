"""Sending results from a device loop to the host."""

from __future__ import annotations

import collections
import enum
import weakref
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from .._marks import GATHER, across_replicas
from .._system import system


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    def __init__(
        self,
        outfeed_mode: IPUOutfeedMode | None = None,
        device_ordinal: int = 0,
        buffer_depth: int = 3,
        **hardware: Any,
    ) -> None:
        known = ("buffer_depth", "optimise_latency", "feed_name")
        system.record("IPUOutfeedQueue", {"buffer_depth": buffer_depth, **hardware}, known)
        if outfeed_mode is not None and not isinstance(outfeed_mode, IPUOutfeedMode):
            raise ValueError(f"outfeed_mode must be an IPUOutfeedMode, not {outfeed_mode!r}.")
        self._keeps_last = outfeed_mode is IPUOutfeedMode.LAST
        # An entry has an array for each tensor, with the replicas along axis 0.
        self._entries: collections.deque[list[np.ndarray]] = collections.deque(maxlen=1 if self._keeps_last else None)
        self._replicas = 1
        self._specs: Any = None
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @property
    def enqueued(self) -> bool:
        return self._specs is not None

    @property
    def deleter(self) -> Any:
        """Drops what has not been dequeued. In a graph, the operation that does."""
        return tf.numpy_function(lambda: self._entries.clear(), [], [])

    def enqueue(self, tensors: Any) -> Any:
        """Takes a tensor, or a tuple, list or dict of them. Returns the operation."""
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            if graph in self._graphs:
                raise ValueError("An outfeed can be enqueued to only once in a graph. Enqueue a tuple or a dict.")
            self._graphs.add(graph)
        tensors = tf.nest.map_structure(tf.convert_to_tensor, tensors)
        self._specs = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), tensors)
        gathered = [across_replicas(GATHER, each[tf.newaxis]) for each in tf.nest.flatten(tensors)]
        return tf.numpy_function(self._receive, gathered, [])

    def dequeue(self) -> Any:
        """Empties the queue. Shapes are [enqueues, replicas, ...], less the first under LAST and the second for one."""
        if self._specs is None:
            raise ValueError("Nothing enqueues to this outfeed yet. Build the program that does first.")
        if tf.executing_eagerly():
            flat = [tf.constant(each) for each in self._take()]
        else:
            flat = tf.numpy_function(self._take, [], [each.dtype for each in tf.nest.flatten(self._specs)])
        return tf.nest.pack_sequence_as(self._specs, tf.nest.flatten(flat))

    def __iter__(self) -> Iterator[Any]:
        """Takes what has been enqueued so far, one entry at a time."""
        while self._entries:
            flat = [tf.constant(each if len(each) > 1 else each[0]) for each in self._entries.popleft()]
            yield tf.nest.pack_sequence_as(self._specs, flat)

    def _receive(self, *arrays: np.ndarray) -> None:
        self._replicas = len(arrays[0])
        self._entries.append([np.array(each) for each in arrays])  # TensorFlow may reuse the buffers.

    def _take(self) -> list[np.ndarray]:
        if self._keeps_last:
            if not self._entries:
                raise ValueError("This outfeed keeps the last value, but has not been given one yet.")
            return [np.array(each if len(each) > 1 else each[0]) for each in self._entries[0]]
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        if entries:
            stacked = [np.stack(each) for each in zip(*entries)]
        else:
            stacked = [
                np.zeros((0, self._replicas, *spec.shape), spec.dtype.as_numpy_dtype)
                for spec in tf.nest.flatten(self._specs)
            ]
        return [each if each.shape[1] > 1 else each[:, 0] for each in stacked]
