"""The methods that Graphcore's Keras adds to a model."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, Callable

from .._system import system
from ..ipu import pipelining_ops
from ..ipu.gradient_accumulation import GradientAccumulationReductionMethod as Reduction
from . import stages
from .state import Accumulation, State, state_of, strategy_of


class ModelMethods:
    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        gradient_accumulation_reduction_method: Reduction | str = "sum",
        *,
        gradient_accumulation_dtype: Any = None,
        dtype: Any = None,
        **hardware: Any,
    ) -> None:
        known = ("offload_weight_update_variables", "replicated_optimizer_state_sharding")
        system.record("set_gradient_accumulation_options", hardware, known)
        _changing(self).accumulation = _accumulation(
            gradient_accumulation_steps_per_replica,
            gradient_accumulation_reduction_method,
            gradient_accumulation_dtype or dtype,
        )

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        device_mapping: list[int] | None = None,
        accumulate_outfeed: bool | None = None,
        gradient_accumulation_reduction_method: Reduction | str = "sum",
        *,
        gradient_accumulation_dtype: Any = None,
        pipeline_schedule: pipelining_ops.PipelineSchedule | None = None,
        **hardware: Any,
    ) -> None:
        pipelining_ops.record_hardware_options("set_pipelining_options", hardware)
        state = _changing(self)
        state.pipelining = _accumulation(
            gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method, gradient_accumulation_dtype
        )
        state.device_mapping, state.schedule = device_mapping, pipeline_schedule
        state.accumulate_outfeed = bool(accumulate_outfeed)

    def set_asynchronous_callbacks(self, asynchronous: bool = False) -> None:
        _changing(self).asynchronous_callbacks = asynchronous

    def set_infeed_queue_options(self, **hardware: Any) -> None:
        system.record("set_infeed_queue_options", hardware, ("prefetch_depth", "optimise_latency"))

    def set_outfeed_queue_options(self, **hardware: Any) -> None:
        system.record("set_outfeed_queue_options", hardware, ("buffer_depth",))

    def get_pipeline_stage_assignment(self) -> list[Any]:
        assignment = stages.assignment_of(self)
        if not assignment:
            raise NotImplementedError("A subclassed model takes its stages from PipelineStage scopes in its call().")
        return assignment

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment: list[Any]) -> None:
        """Takes what `get_pipeline_stage_assignment` gave, or for a Sequential model a stage for each layer."""
        given, current = pipeline_stage_assignment, self.get_pipeline_stage_assignment()
        if not isinstance(given, list) or len(given) != len(current):
            raise ValueError(f"The assignment must be a list with an entry for each of the {len(current)} layers.")
        if stages.is_sequential(self) and all(isinstance(each, int) for each in given):
            given = [dataclasses.replace(each, pipeline_stage=stage) for each, stage in zip(current, given)]
        if any(type(new) is not type(old) or new.layer is not old.layer for new, old in zip(given, current)):
            raise ValueError("The assignment must have the entries of get_pipeline_stage_assignment(), in their order.")
        state = _changing(self)
        previous, state.assignment = state.assignment, [dataclasses.replace(each) for each in given]
        try:
            stages.staged_calls(self, [])
        except ValueError:
            state.assignment = previous
            raise

    def reset_pipeline_stage_assignment(self) -> None:
        cleared = [dataclasses.replace(each, pipeline_stage=None) for each in self.get_pipeline_stage_assignment()]
        _changing(self).assignment = cleared

    def print_pipeline_stage_assignment_summary(
        self, line_length: int | None = None, print_fn: Callable[[str], Any] | None = None
    ) -> None:
        rows = [
            (f"{each.layer.name} ({type(each.layer).__name__})", each.pipeline_stage)
            for each in self.get_pipeline_stage_assignment()
        ]
        for layer, stage in [("Layer (type)", "Pipeline stage"), *rows]:
            (print_fn or print)(f"{layer:{max((line_length or 65) - 15, 1)}} {stage}")


def _changing(model: Any) -> State:
    if strategy_of(model) is None:
        raise RuntimeError("This is for models on an IPU. Create the model inside `with IPUStrategy().scope():`.")
    model.train_function = model.test_function = model.predict_function = None
    return state_of(model)


def _accumulation(count: int | None, reduction: Reduction | str, dtype: Any) -> Accumulation:
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"gradient_accumulation_steps_per_replica must be positive, not {count}.")
    return Accumulation(count, Reduction.parse(reduction), dtype)
