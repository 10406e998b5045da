"""`ipu.distributed`: the strategy for several processes, and collectives between their hosts."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from ipu_core import processes

from ... import popdist
from .._marks import current_scope
from .._system import system
from .cross_replica_ops import cross_replica_mean, cross_replica_sum
from .ipu_strategy import IPUStrategyV1

_replicas_in_sync: contextvars.ContextVar[int] = contextvars.ContextVar("replicas_in_sync", default=1)


def allgather(value: Any, tensor_name: str | None = None) -> tf.Tensor:
    """Every process's value, along a new first dimension."""
    value, group = tf.convert_to_tensor(value), processes.join()

    def gather(own: np.ndarray) -> np.ndarray:
        own = np.asarray(own)
        return np.stack(
            [np.frombuffer(each, own.dtype).reshape(own.shape) for each in group.gather_bytes(own.tobytes())]
        )

    gathered = tf.numpy_function(gather, [value], value.dtype) if group.size > 1 else value[None]
    return tf.ensure_shape(gathered, tf.TensorShape([group.size]).concatenate(value.shape))


def allreduce(value: Any, reduce_op: Any, tensor_name: str | None = None) -> tf.Tensor:
    return (tf.reduce_mean if _is_mean(reduce_op) else tf.reduce_sum)(allgather(value), axis=0)


def broadcast(value: Any, root_rank: int = 0, tensor_name: str | None = None) -> tf.Tensor:
    return allgather(value)[root_rank]


class PopDistStrategy(IPUStrategyV1):
    """Unlike `IPUStrategy` it counts its replicas, so Keras divides the loss by them and trains on their mean."""

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        add_ipu_cross_replica_reductions: bool = True,
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        if not add_ipu_cross_replica_reductions:
            raise NotImplementedError("PopDistStrategy is emulated only with add_ipu_cross_replica_reductions=True.")
        super().__init__(ipu_device, "/device:CPU:0", enable_dataset_iterators, enable_keras_extensions)
        popdist.init()
        _count_replicas_in_sync()
        self.num_replicas_in_sync = popdist.getNumTotalReplicas()

    def update_ipu_config(self, config: Any) -> None:
        distribution = config.experimental.multi_replica_distribution
        distribution.process_count, distribution.process_index = popdist.getNumInstances(), popdist.getInstanceIndex()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Variables that are made inside it start from process 0's values."""
        is_shared = popdist.getNumInstances() > 1
        if is_shared and system.is_configured and system.settings.processes == 1:
            raise ValueError(
                "The IPUs were configured for one process, so gradients would not be shared. Call "
                "popdist.tensorflow.set_ipu_config(config) before configure_ipu_system()."
            )
        token = _replicas_in_sync.set(self.num_replicas_in_sync)
        try:
            with super().scope(), tf.variable_creator_scope(_create_alike) if is_shared else contextlib.nullcontext():
                yield
        finally:
            _replicas_in_sync.reset(token)

    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        """Over the replicas in a program on the IPU, and over the processes on the host."""
        is_mean = _is_mean(reduce_op)
        if axis is not None:
            value = (tf.reduce_mean if is_mean else tf.reduce_sum)(value, axis)
        if tf.executing_eagerly() or current_scope().device is None:
            return allreduce(value, reduce_op)
        return (cross_replica_mean if is_mean else cross_replica_sum)(value)


def _is_mean(reduce_op: Any) -> bool:
    return tf.distribute.ReduceOp(str(getattr(reduce_op, "value", reduce_op)).upper()) is tf.distribute.ReduceOp.MEAN


def _create_alike(create: Callable[..., Any], **arguments: Any) -> Any:
    own = arguments["initial_value"]

    def initial_value() -> Any:
        value = own() if callable(own) else own
        if hasattr(value, "checkpoint_position"):  # Every process restores it.
            return value
        return broadcast(tf.convert_to_tensor(value, arguments.get("dtype")))

    return create(**{**arguments, "initial_value": initial_value})


@functools.lru_cache(maxsize=None)
def _count_replicas_in_sync() -> None:
    """Ours run under TensorFlow's default strategy, which Keras and `compute_average_loss` ask for this number."""
    default = tf.distribute.get_strategy().extended
    type(default)._num_replicas_in_sync = property(lambda _: _replicas_in_sync.get())
