"""Optimisers that wrap another: accumulating its gradients, and averaging them over the replicas."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Tuple

import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ipu_core.portable import strict

from .._summing import all_reduce_sums
from .._system import system
from .._variables import mark_on_ipu
from .cross_replica_ops import cross_replica_mean
from .gradient_accumulation import GradientAccumulationReductionMethod

Reduction = GradientAccumulationReductionMethod
_Pairs = Iterable[Tuple[Any, Any]]


class IpuOptimizer(tf.compat.v1.train.Optimizer):
    """Wraps a version 1 optimiser or a Keras one."""

    def __init__(self, opt: Any, name: str | None = None) -> None:
        if not hasattr(opt, "apply_gradients"):
            raise TypeError(f"Expected an optimiser to wrap, not {opt!r}.")
        super().__init__(use_locking=False, name=name or type(self).__name__)
        self._opt = opt

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> list[tuple[Any, Any]]:
        if var_list is None and tf.compat.v1.executing_eagerly_outside_functions():
            var_list = _variables_read()  # There is no collection of trainable ones then.
        if isinstance(self._opt, tf.compat.v1.train.Optimizer):
            return self._opt.compute_gradients(loss, var_list=var_list, **kwargs)
        return super().compute_gradients(loss, var_list=var_list, **kwargs)

    def apply_gradients(self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None) -> Any:
        if isinstance(self._opt, tf.compat.v1.train.Optimizer):
            return self._opt.apply_gradients(list(grads_and_vars), global_step, name)
        self._opt.apply_gradients([pair for pair in grads_and_vars if pair[0] is not None])
        return tf.no_op() if global_step is None else global_step.assign_add(1, read_value=False)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._opt.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._opt.get_slot_names()

    def variables(self) -> list[Any]:
        found = self._opt.variables
        return list(found if isinstance(found, list) else found())


class CrossReplicaOptimizer(IpuOptimizer):
    def apply_gradients(self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None) -> Any:
        averaged = [(None if each is None else cross_replica_mean(each), var) for each, var in grads_and_vars]
        with all_reduce_sums(False):  # Or a Keras optimiser would add up the averages.
            return super().apply_gradients(averaged, global_step, name)


class ShardedOptimizer(IpuOptimizer):
    """On an IPU this keeps each gradient on the shard of its forward operation."""


class MapGradientOptimizer(IpuOptimizer):
    def __init__(
        self, wrapped_optimizer: Any, gradient_mapping_function: Callable[..., Any], name: str = "MapGradientOptimizer"
    ) -> None:
        super().__init__(wrapped_optimizer, name)
        self._map = gradient_mapping_function

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> list[tuple[Any, Any]]:
        pairs = super().compute_gradients(loss, var_list, **kwargs)
        return [(None if each is None else self._map(each, var), var) for each, var in pairs]


class GradientAccumulationOptimizerV2(IpuOptimizer):
    """Updates once for every `num_mini_batches` calls. The two arguments on where its state lies change no result."""

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: Any = None,
        reduction_method: Reduction | str = Reduction.SUM,
        name: str = "GradientAccumulationOptimizerV2",
    ) -> None:
        super().__init__(opt, name)
        if not tf.is_tensor(num_mini_batches) and num_mini_batches < 1:
            raise ValueError(f"num_mini_batches must be positive, not {num_mini_batches}.")
        hardware = dict(
            offload_weight_update_variables=offload_weight_update_variables,
            replicated_optimizer_state_sharding=replicated_optimizer_state_sharding,
        )
        system.record("GradientAccumulationOptimizerV2", hardware, known=hardware)
        check_sharding(hardware)
        self._count = num_mini_batches
        self._dtype = dtype
        self._reduction = Reduction.parse(reduction_method)
        self._state: dict[int, tf.Variable] = {}

    def apply_gradients(self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None) -> Any:
        if not _is_in_a_loop():
            raise ValueError(f"{type(self).__name__} must be used inside a loop on the IPU, such as loops.repeat().")
        return self.accumulate(grads_and_vars, global_step, name)

    def accumulate(self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None) -> Any:
        """`apply_gradients`, for a function that a loop will call."""
        pairs = list(grads_and_vars)
        done = self._zeros(self, (), tf.int32)
        before, count = done.read_value(), tf.cast(self._count, tf.int32)
        totals = [None if each is None else self._accumulate(each, var, before, count) for each, var in pairs]

        def update() -> None:
            values = [None if total is None else total.read_value() for total in totals]
            IpuOptimizer.apply_gradients(self, zip(values, (var for _, var in pairs)), global_step, name)
            for total in (total for total in totals if total is not None):
                total.assign(tf.zeros(total.shape, total.dtype), read_value=False)

        tf.cond(tf.equal(before + 1, count), update, lambda: None)
        return done.assign((before + 1) % count, read_value=False)

    def _accumulate(self, gradient: Any, var: Any, before: tf.Tensor, count: tf.Tensor) -> tf.Variable:
        """In float32, so that a half accumulator is rounded once for each micro batch."""
        chosen = self._dtype(var) if callable(self._dtype) and not isinstance(self._dtype, type) else self._dtype
        total = self._zeros(var, var.shape, tf.as_dtype(chosen or var.dtype).base_dtype)
        old, new = (tf.cast(tf.convert_to_tensor(each), tf.float32) for each in (total, gradient))
        if self._reduction is Reduction.MEAN:
            new /= tf.cast(count, tf.float32)
        elif self._reduction is Reduction.RUNNING_MEAN:
            earlier = tf.cast(before, tf.float32)
            old, new = old * (earlier / (earlier + 1)), new / (earlier + 1)
        total.assign(tf.cast(old + new, total.dtype), read_value=False)
        return total

    def _zeros(self, owner: Any, shape: Any, dtype: tf.DType) -> tf.Variable:
        if id(owner) not in self._state:
            self._state[id(owner)] = device_state(shape, dtype)
        return self._state[id(owner)]


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    def __init__(self, opt: Any, num_mini_batches: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(CrossReplicaOptimizer(opt), num_mini_batches, *args, **kwargs)


class GradientAccumulationOptimizer(GradientAccumulationOptimizerV2):
    def __init__(
        self, opt: Any, num_mini_batches: int, verify_usage: bool = True, name: str = "GradientAccumulationOptimizer"
    ) -> None:
        super().__init__(opt, num_mini_batches, name=name)


class CrossReplicaGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    def __init__(self, opt: Any, num_mini_batches: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(CrossReplicaOptimizer(opt), num_mini_batches, *args, **kwargs)


def check_sharding(options: dict[str, Any]) -> None:
    offloads = options.get("offload_weight_update_variables")
    if options.get("replicated_optimizer_state_sharding") and offloads is not None and not offloads:
        message = "replicated_optimizer_state_sharding cannot be used with offload_weight_update_variables=False."
        strict.breach("tensorflow sharding on the chip", ValueError(message))


def _is_in_a_loop() -> bool:
    return any(isinstance(graph, WhileBodyFuncGraph) for graph in _graphs_being_traced())


def _graphs_being_traced() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def device_state(shape: Any, dtype: tf.DType) -> tf.Variable:
    """Zeros that belong to the graphs being traced. `tf.Variable` could not be made again on a second trace."""
    with tf.init_scope():
        variable = mark_on_ipu(ResourceVariable(tf.zeros(shape, dtype), trainable=False, name="accumulator"))
    for graph in _graphs_being_traced():
        graph.add_to_collection(("ipu_state",), variable)
    return variable


def _variables_read() -> list[tf.Variable]:
    """The trainable variables that the graph being traced has used, in the order of first use."""
    graph = tf.compat.v1.get_default_graph()
    by_handle = {id(each.handle): each for each in getattr(graph, "_watched_variables", ()) if each.trainable}
    return [by_handle[id(each)] for each in graph.external_captures if id(each) in by_handle]
