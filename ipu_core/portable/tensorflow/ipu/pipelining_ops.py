"""Pipelines. Weights change only once the pipeline has drained, so the stages can simply run in turn."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_core.portable import strict

from .._calling import as_list, call_with_infeed, returned_tensors
from .._compiler.program import run_on_ipu
from .._marks import scope
from .._system import system
from . import loops
from .gradient_accumulation import GradientAccumulationReductionMethod as Reduction
from .optimizers import GradientAccumulationOptimizerV2, check_sharding, device_state

_HARDWARE_OPTIONS = (
    "backward_propagation_stages_poplar_options",
    "forward_propagation_stages_poplar_options",
    "offload_activations",
    "offload_gradient_accumulation_buffers",
    "offload_weight_update_variables",
    "offload_weights",
    "recomputation_mode",
    "replicated_optimizer_state_sharding",
    "replicated_weight_sharding",
    "weight_update_poplar_options",
)


class PipelineSchedule(enum.IntEnum):
    Grouped = 0
    Interleaved = 1
    Sequential = 2


class RecomputationMode(enum.Enum):
    Auto = 0
    RecomputeThenBackpropagate = 1
    RecomputeAndBackpropagateInterleaved = 2


@dataclasses.dataclass
class PipelineStageOptions:
    convolution_options: dict[str, str] | None = None
    matmul_options: dict[str, str] | None = None
    slice_options: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if "partialsType" in {**(self.convolution_options or {}), **(self.matmul_options or {})}:
            raise NotImplementedError("A stage's own partialsType is not emulated. Use scopes.partials_type() in it.")


def recomputation_checkpoint(tensors: Any, name: str | None = None) -> Any:
    """Nothing is recomputed here, so there is nothing to keep."""
    return tensors


class OptimizerFunctionOutput:
    def __init__(
        self,
        opt: Any,
        loss: tf.Tensor,
        compute_gradients_args: Sequence[Any] | None = None,
        compute_gradients_kwargs: dict[str, Any] | None = None,
        apply_gradients_args: Sequence[Any] | None = None,
        apply_gradients_kwargs: dict[str, Any] | None = None,
        variables: Sequence[Any] | None = None,
    ) -> None:
        if not hasattr(opt, "apply_gradients") or not tf.is_tensor(loss):
            raise TypeError(f"OptimizerFunctionOutput takes an optimiser and a loss tensor, not {opt!r} and {loss!r}.")
        self.opt = opt
        self.loss = loss
        self.compute_gradients_args = compute_gradients_args or ()
        self.compute_gradients_kwargs = {
            **({"var_list": variables} if variables else {}),
            **(compute_gradients_kwargs or {}),
        }
        self.apply_gradients_args = apply_gradients_args or ()
        self.apply_gradients_kwargs = apply_gradients_kwargs or {}


def pipeline(
    computational_stages: Sequence[Callable[..., Any]],
    gradient_accumulation_count: Any = None,
    *,
    gradient_accumulation_dtype: Any = None,
    repeat_count: Any = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: Any = None,
    outfeed_queue: Any = None,
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None,
    device_mapping: Sequence[int] | None = None,
    pipeline_schedule: PipelineSchedule | None = None,
    continuous_weight_updates: bool = False,
    outfeed_loss: bool = False,
    accumulate_outfeed: bool = False,
    accumulate_outfeed_dtype: Any = None,
    reduction_method: Reduction | str = Reduction.SUM,
    name: str | None = None,
    **hardware: Any,
) -> Any:
    """Returns an operation that takes count x repeat_count micro batches, and makes repeat_count updates."""
    stages, count = computational_stages, gradient_accumulation_count
    record_hardware_options("pipeline", hardware)
    if not isinstance(stages, (list, tuple)):
        raise TypeError(f"computational_stages must be a list of functions, not a {type(stages).__name__}.")
    ipus = check_layout(len(stages), count, device_mapping, pipeline_schedule, optimizer_function is not None)
    if optimizer_function is not None:
        check_sharding(hardware)
    if continuous_weight_updates:
        raise NotImplementedError("continuous_weight_updates is not emulated: weights change once the pipeline drains.")
    if batch_serialization_iterations != 1:
        if batch_serialization_iterations < 1 or pipeline_schedule != PipelineSchedule.Sequential:
            raise ValueError("batch_serialization_iterations must be positive, and needs the Sequential schedule.")
        count = count * batch_serialization_iterations
    if accumulate_outfeed and outfeed_queue is None:
        raise ValueError("accumulate_outfeed needs an outfeed_queue.")
    if outfeed_loss and (optimizer_function is None or outfeed_queue is None):
        raise ValueError("outfeed_loss needs an optimizer_function and an outfeed_queue.")

    def micro_batch() -> None:
        values = _run_stages(stages, ipus, [tf.convert_to_tensor(each) for each in as_list(inputs)], infeed_queue)
        if optimizer_function is not None:
            output = optimizer_function(*values)
            _check_optimizer(output)
            accumulating = GradientAccumulationOptimizerV2(
                output.opt, count, dtype=gradient_accumulation_dtype, reduction_method=reduction_method
            )
            pairs = accumulating.compute_gradients(
                output.loss, *output.compute_gradients_args, **output.compute_gradients_kwargs
            )
            accumulating.apply_gradients(pairs, *output.apply_gradients_args, **output.apply_gradients_kwargs)
        elif values and outfeed_queue is None:
            raise ValueError("The last stage returns tensors, but there is no outfeed_queue or optimizer_function.")
        if outfeed_queue is not None and values:
            results = output.loss if outfeed_loss else values
            if accumulate_outfeed:
                _enqueue_sums(outfeed_queue, results, count, accumulate_outfeed_dtype)
            else:
                outfeed_queue.enqueue(results)

    with tf.name_scope(name or "pipeline"):
        return run_on_ipu(lambda: loops.repeat(count * repeat_count, micro_batch))


def record_hardware_options(function: str, options: dict[str, Any]) -> None:
    system.record(function, options, _HARDWARE_OPTIONS)


def _enqueue_sums(outfeed_queue: Any, results: Any, count: Any, dtype: Any) -> None:
    """Once for every `count` micro batches."""

    def add(result: tf.Tensor) -> tf.Variable:
        chosen = dtype(result) if callable(dtype) and not isinstance(dtype, type) else dtype
        total = device_state(result.shape, tf.as_dtype(chosen or result.dtype))
        total.assign_add(tf.cast(result, total.dtype), read_value=False)
        return total

    totals, done = tf.nest.map_structure(add, results), device_state((), tf.int32)
    done.assign((done + 1) % tf.cast(count, tf.int32), read_value=False)

    def send() -> None:
        outfeed_queue.enqueue(totals)
        for total in tf.nest.flatten(totals):
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)

    tf.cond(tf.equal(done, 0), send, lambda: None)


def check_layout(
    stages: int, count: Any, mapping: Sequence[int] | None, schedule: PipelineSchedule | None, training: bool
) -> Sequence[int]:
    """Returns the IPU of each stage."""
    if stages < 2:
        raise ValueError(f"A pipeline needs at least two stages, not {stages}.")
    if count is None or (not tf.is_tensor(count) and count < 1):
        raise ValueError(f"gradient_accumulation_count must be a positive number, not {count}.")
    ipus = range(stages) if mapping is None else mapping
    if len(ipus) != stages or any(tf.nest.is_nested(each) or each < 0 for each in list(ipus)):
        raise ValueError(f"device_mapping needs an IPU's index for each of the {stages} stages, not {mapping}.")
    schedule = PipelineSchedule(schedule or 0)
    if training and schedule is PipelineSchedule.Interleaved and len(set(ipus)) < len(ipus):
        raise ValueError("The Interleaved schedule cannot train with two stages on one IPU. Use Grouped.")
    multiple = {PipelineSchedule.Grouped: 2 * stages, PipelineSchedule.Interleaved: stages}.get(schedule, 1)
    known = tf.get_static_value(count)
    if training and known is not None and known % multiple:
        raise ValueError(
            f"To train {stages} stages with the {schedule.name} schedule, gradient_accumulation_count must be a "
            f"multiple of {multiple}, but it is {known}."
        )
    return ipus


def _run_stages(
    stages: Sequence[Callable[..., Any]], ipus: Sequence[int], values: list[tf.Tensor], infeed_queue: Any
) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    owners: dict[str, int] = {}
    for number, (stage, ipu) in enumerate(zip(stages, ipus)):
        known, role = len(graph.get_operations()), f"Stage {number}"
        with scope(shard=ipu):
            tf.no_op()  # Even a stage that does nothing takes its IPU.
            values = returned_tensors(call_with_infeed(stage, values, None if number else infeed_queue, role), role)
        for op in graph.get_operations()[known:]:
            for handle in (each for each in op.inputs if each.dtype == tf.resource):
                first = owners.setdefault(handle.name, number)
                if ipus[first] != ipu:
                    raise ValueError(
                        f"Stages {first} and {number} share a variable (read by {op.name}), so they must share an "
                        f"IPU, but are on {ipus[first]} and {ipu}. Change device_mapping."
                    )
    return values


def _check_optimizer(output: Any) -> None:
    if not isinstance(output, OptimizerFunctionOutput):
        raise TypeError(f"optimizer_function must return an OptimizerFunctionOutput, not {output!r}.")
    optimizer = output.opt
    _check_signature(type(optimizer))
    while optimizer is not None:
        if isinstance(optimizer, GradientAccumulationOptimizerV2):
            raise ValueError(f"A pipeline accumulates gradients itself. Do not add {type(optimizer).__name__} to it.")
        optimizer = getattr(optimizer, "_opt", None)


def _check_signature(optimizer: type) -> None:
    """The SDK reads it with `inspect.getargspec`. Our own wrappers stand for the SDK's, which pass."""
    method = getattr(optimizer, "apply_gradients", None)
    if method is None or method.__module__ == GradientAccumulationOptimizerV2.__module__:
        return
    signature = inspect.getfullargspec(method)
    if signature.annotations or signature.kwonlyargs:
        message = (
            f"{optimizer.__name__}.apply_gradients has type annotations or keyword-only parameters, which the SDK's "
            "pipeline cannot inspect. Remove them."
        )
        strict.breach("tensorflow optimiser's signature", ValueError(message))
