"""Under `IPUStrategy`, a Keras optimiser's all-reduce of its gradients is a sum over the replicas."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Any, Iterator

import tensorflow as tf

from ._versions import default_replica_context

_summing = contextvars.ContextVar("summing", default=False)


@contextlib.contextmanager
def all_reduce_sums(wanted: bool) -> Iterator[None]:
    _watch_all_reduce()
    token = _summing.set(wanted)
    try:
        yield
    finally:
        _summing.reset(token)


@functools.lru_cache(maxsize=None)
def _watch_all_reduce() -> None:
    context = default_replica_context()
    stock = context.all_reduce

    def all_reduce(reduce_op: Any, value: Any, options: Any = None) -> Any:
        if not _summing.get():
            return stock(reduce_op, value, options)
        from .ipu.cross_replica_ops import cross_replica_mean, cross_replica_sum

        if str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN":
            return tf.nest.map_structure(cross_replica_mean, value)
        return tf.nest.map_structure(cross_replica_sum, value)

    context.all_reduce = all_reduce
