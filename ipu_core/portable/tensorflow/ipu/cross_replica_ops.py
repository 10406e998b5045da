"""Reducing a tensor over the replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._calling import library_function
from .._marks import SUM, across_replicas


@library_function
def cross_replica_sum(x: Any, name: str | None = None) -> tf.Tensor:
    @tf.custom_gradient
    def total(tensor: tf.Tensor) -> Any:
        return across_replicas(SUM, tensor), lambda gradient: across_replicas(SUM, gradient)

    with tf.name_scope(name or "cross_replica_sum"):
        return total(tf.convert_to_tensor(x))


@library_function
def cross_replica_mean(x: Any, name: str | None = None) -> tf.Tensor:
    total = cross_replica_sum(x, name)
    return total / tf.cast(across_replicas(SUM, tf.constant(1)), total.dtype)
