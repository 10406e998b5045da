"""Reducing a tensor over the replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .._marks import SUM, across_replicas


def cross_replica_sum(x: Any, replica_group_size: int | None = None, name: str | None = None) -> tf.Tensor:
    if replica_group_size:
        raise NotImplementedError("Groups of replicas are not emulated. Leave replica_group_size out, to use them all.")

    @tf.custom_gradient
    def total(tensor: tf.Tensor) -> Any:
        return across_replicas(SUM, tensor), lambda gradient: across_replicas(SUM, gradient)

    with tf.name_scope(name or "cross_replica_sum"):
        return total(tf.convert_to_tensor(x))


def cross_replica_mean(x: Any, replica_group_size: int | None = None, name: str | None = None) -> tf.Tensor:
    total = cross_replica_sum(x, replica_group_size, name)
    return total / tf.cast(across_replicas(SUM, tf.constant(1)), total.dtype)
