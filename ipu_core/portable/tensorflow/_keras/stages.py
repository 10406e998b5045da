"""Assigning a model's layers to pipeline stages. The stages decide the rules and the IPUs needed, but no result."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import operator
from typing import Any, Iterator, NamedTuple

import tensorflow as tf

from . import extend_keras
from .state import state_of

_stage: contextvars.ContextVar[int | None] = contextvars.ContextVar("stage", default=None)
_calls: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("calls", default=None)


class Call(NamedTuple):
    layer: Any
    stage: int | None


@contextlib.contextmanager
def PipelineStage(stage: int) -> Iterator[None]:
    """Puts on that stage the calls of layers inside it, and all calls of the layers that are made inside it."""
    if operator.index(stage) < 0:
        raise ValueError(f"A pipeline stage cannot be negative, as {stage} is.")
    extend_keras()
    token = _stage.set(stage)
    try:
        yield
    finally:
        _stage.reset(token)


def note_stage(layer_or_node: Any) -> None:
    if _stage.get() is not None:
        vars(layer_or_node)["_ipu_stage"] = _stage.get()


def note_call(layer: Any) -> None:
    calls, stage = _calls.get(), _stage.get()
    if calls is not None:
        calls.append(Call(layer, vars(layer).get("_ipu_stage") if stage is None else stage))


@contextlib.contextmanager
def recording_calls() -> Iterator[list[Call]]:
    """A subclassed model shows its stages only as it is traced."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


@dataclasses.dataclass
class SequentialLayerPipelineStageAssignment:
    layer: Any
    pipeline_stage: int | None = None


@dataclasses.dataclass
class FunctionalLayerPipelineStageAssignment:
    layer: Any
    node_index: int
    pipeline_stage: int | None = None

    @property
    def inbound_layers(self) -> list[Any]:
        return tf.nest.flatten(_node(self).inbound_layers)


def assignment_of(model: Any) -> list[Any]:
    """An entry for each call of a layer, in an order in which they can run. Empty for a subclassed model."""
    given = state_of(model).assignment
    if given is not None:
        return [dataclasses.replace(each) for each in given]
    if is_sequential(model):
        nodes = [layer.inbound_nodes[-1] if layer.inbound_nodes else None for layer in model.layers]
        return [
            SequentialLayerPipelineStageAssignment(*each)
            for each in zip(model.layers, map(_noted, model.layers, nodes))
        ]
    by_depth = model._nodes_by_depth if model._is_graph_network else {}
    return [
        FunctionalLayerPipelineStageAssignment(
            node.layer, node.layer.inbound_nodes.index(node), _noted(node.layer, node)
        )
        for depth in sorted(by_depth, reverse=True)
        for node in by_depth[depth]
        if not node.is_input
    ]


def is_sequential(model: Any) -> bool:
    return hasattr(model, "_has_explicit_input_shape")


def staged_calls(model: Any, traced: list[Call]) -> list[Call]:
    """The calls of a pipelined model, checked. Empty if it has no stages."""
    calls = _assigned_calls(model)
    if not calls and state_of(model).assignment is None:
        calls = [each for each in traced if each.stage is not None]
    stages = {each.stage for each in calls}
    if stages <= {None}:
        return []
    if None in stages:
        missing = ", ".join(each.layer.name for each in calls if each.stage is None)
        raise ValueError(f"All layers of a pipelined model need a stage, but these have none: {missing}.")
    if stages != set(range(len(stages))):
        raise ValueError(f"Pipeline stages must be numbered from 0 without a gap, not {sorted(map(str, stages))}.")
    return calls


def check_shared_weights(calls: list[Call], ipus: Any) -> None:
    owners: dict[int, int | None] = {}
    for layer, stage in calls:
        # A model's weights are those of its layers, which may have stages of their own.
        for weight in layer._trainable_weights if hasattr(layer, "layers") else layer.weights:
            first = owners.setdefault(id(weight), stage)
            if ipus[first] != ipus[stage]:
                raise ValueError(
                    f"Stages {first} and {stage} share the variable {weight.name}, so they must share an IPU, but are "
                    f"on {ipus[first]} and {ipus[stage]}. Change device_mapping."
                )


def _assigned_calls(model: Any) -> list[Call]:
    assignment = assignment_of(model)
    _check_order(model, assignment)
    calls: list[Call] = []
    for each in assignment:
        is_model = each.pipeline_stage is None and hasattr(each.layer, "_is_graph_network")
        calls += (_assigned_calls(each.layer) if is_model else []) or [Call(each.layer, each.pipeline_stage)]
    return calls if any(each.stage is not None for each in calls) else []


def _check_order(model: Any, assignment: list[Any]) -> None:
    if is_sequential(model):
        edges = list(zip(assignment, assignment[1:]))
    else:
        by_node = {id(_node(each)): each for each in assignment}
        edges = [(by_node[id(n)], each) for each in assignment for n in _node(each).parent_nodes if id(n) in by_node]
    for source, user in edges:
        if None not in (source.pipeline_stage, user.pipeline_stage) and source.pipeline_stage > user.pipeline_stage:
            raise ValueError(
                f"{user.layer.name} is on stage {user.pipeline_stage}, but needs the output of {source.layer.name} "
                f"from the later stage {source.pipeline_stage}."
            )


def _node(assignment: Any) -> Any:
    return assignment.layer.inbound_nodes[assignment.node_index]


def _noted(layer: Any, node: Any) -> int | None:
    return getattr(node, "_ipu_stage", vars(layer).get("_ipu_stage"))
