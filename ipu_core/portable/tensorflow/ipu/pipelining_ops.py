"""Pipelines. Weights change only once the pipeline has drained, so the stages can simply run in turn."""

from __future__ import annotations

import enum
from typing import Any, Callable, Sequence

import tensorflow as tf

from .._calling import as_list, call_with_infeed, library_function, returned_tensors
from .._compiler.program import run_on_ipu
from .._marks import scope
from . import loops
from .gradient_accumulation import GradientAccumulationReductionMethod as Reduction
from .optimizers import GradientAccumulationOptimizerV2


class PipelineSchedule(enum.IntEnum):
    Grouped = 0
    Interleaved = 1
    Sequential = 2


class OptimizerFunctionOutput:
    def __init__(self, opt: Any, loss: tf.Tensor, compute_gradients_kwargs: dict[str, Any] | None = None) -> None:
        if not hasattr(opt, "apply_gradients") or not tf.is_tensor(loss):
            raise TypeError(f"OptimizerFunctionOutput takes an optimiser and a loss tensor, not {opt!r} and {loss!r}.")
        self.opt = opt
        self.loss = loss
        self.compute_gradients_kwargs = compute_gradients_kwargs or {}


@library_function
def pipeline(
    computational_stages: Sequence[Callable[..., Any]],
    gradient_accumulation_count: Any = None,
    *,
    gradient_accumulation_dtype: Any = None,
    repeat_count: Any = 1,
    inputs: Any = None,
    infeed_queue: Any = None,
    outfeed_queue: Any = None,
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None,
    device_mapping: Sequence[int] | None = None,
    pipeline_schedule: PipelineSchedule | None = None,
    offload_weight_update_variables: bool | None = None,
    replicated_optimizer_state_sharding: bool = False,
    outfeed_loss: bool = False,
    reduction_method: Reduction | str = Reduction.SUM,
    name: str | None = None,
) -> Any:
    """Returns an operation that takes count x repeat_count micro batches, and makes repeat_count updates."""
    stages, count = computational_stages, gradient_accumulation_count
    ipus = _check_layout(stages, count, device_mapping, pipeline_schedule, optimizer_function is not None)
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
            accumulating.apply_gradients(accumulating.compute_gradients(output.loss, **output.compute_gradients_kwargs))
        elif values and outfeed_queue is None:
            raise ValueError("The last stage returns tensors, but there is no outfeed_queue or optimizer_function.")
        if outfeed_queue is not None and values:
            outfeed_queue.enqueue(output.loss if outfeed_loss else values)

    with tf.name_scope(name or "pipeline"):
        return run_on_ipu(lambda: loops.repeat(count * repeat_count, micro_batch))


def _check_layout(
    stages: Any, count: Any, mapping: Sequence[int] | None, schedule: PipelineSchedule | None, training: bool
) -> Sequence[int]:
    """Returns the IPU of each stage."""
    if not isinstance(stages, (list, tuple)):
        raise TypeError(f"computational_stages must be a list of functions, not a {type(stages).__name__}.")
    if len(stages) < 2:
        raise ValueError(f"A pipeline needs at least two stages, not {len(stages)}.")
    if count is None or (not tf.is_tensor(count) and count < 1):
        raise ValueError(f"gradient_accumulation_count must be a positive number, not {count}.")
    ipus = range(len(stages)) if mapping is None else mapping
    if len(ipus) != len(stages) or min(ipus) < 0:
        raise ValueError(f"device_mapping needs an IPU's index for each of the {len(stages)} stages, not {mapping}.")
    schedule = PipelineSchedule(schedule or 0)
    if training and schedule is PipelineSchedule.Interleaved and len(set(ipus)) < len(ipus):
        raise ValueError("The Interleaved schedule cannot train with two stages on one IPU. Use Grouped.")
    multiple = {PipelineSchedule.Grouped: 2 * len(stages), PipelineSchedule.Interleaved: len(stages)}.get(schedule, 1)
    known = tf.get_static_value(count)
    if training and known is not None and known % multiple:
        raise ValueError(
            f"To train {len(stages)} stages with the {schedule.name} schedule, gradient_accumulation_count must be a "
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
    while optimizer is not None:
        if isinstance(optimizer, GradientAccumulationOptimizerV2):
            raise ValueError(f"A pipeline accumulates gradients itself. Do not add {type(optimizer).__name__} to it.")
        optimizer = getattr(optimizer, "_opt", None)
