"""Fewer passes over memory for ReLUs and additions. None of this changes a value."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import fx

from .graphs import append_call, aten, is_mutation, operations, remove_dead_code, replace, shape_of, sole_user
from .own_layers import FINISHES


def pool_before_relu(graph: fx.Graph) -> None:
    """The two commute, forward and backward, and the pooled tensor is the smaller."""
    for pool in operations(graph):
        relu: Any = pool.args[0] if pool.target is aten.max_pool2d_with_indices.default else None
        if relu is None or relu.target is not aten.relu.default:
            continue
        results: dict[Any, Any] = {user.args[1]: user for user in pool.users if user.target is operator.getitem}
        if len(results) != len(pool.users) or 0 not in results:
            continue
        spreads = list(results[1].users) if 1 in results else []
        gates: list[Any] = [sole_user(each) for each in spreads]
        gated = all(
            spread.target is aten.max_pool2d_with_indices_backward.default and _gate_of(gate, spread) is relu
            for spread, gate in zip(spreads, gates)
        )
        if not gated or set(relu.users) != {pool, *spreads, *gates}:
            continue
        pooled = append_call(results[0], aten.relu.default)
        for spread, gate in zip(spreads, gates):
            with graph.inserting_before(spread):
                early_gate = graph.call_function(gate.target, (spread.args[0], pooled, 0))
            early_gate.meta["val"] = pooled.meta["val"]
            spread.update_arg(0, early_gate)
            replace(gate, spread)
        replace(relu, relu.args[0])


def finish_in_layers(graph: fx.Graph) -> None:
    """Let our layers do the addition, and then the ReLU or its gradient, that follow them."""
    # A layer moves down to the operation that it takes over, but not past a change to the weights or buffers.
    movable = set(itertools.takewhile(lambda node: not is_mutation(node), operations(graph)))
    for node in operations(graph):
        if not node.meta.get(FINISHES):
            continue
        for name, operand_of in (("addend", _addend_of), ("gate", _gate_of), ("relu", _is_relu)):
            user = sole_user(node)
            operand = user in movable and operand_of(user, node)
            if user and operand:
                node.update_kwarg(name, operand)
                user.prepend(node)
                node.meta["val"] = user.meta["val"]
                replace(user, node)
    remove_dead_code(graph)


def _addend_of(user: Any, node: fx.Node) -> Any:
    if user.target is not aten.add.Tensor or user.kwargs:
        return None
    other = user.args[1] if user.args[0] is node else user.args[0]
    return other if _is_like(other, node) else None


def _gate_of(user: Any, node: fx.Node) -> Any:
    if user is None or user.target is not aten.threshold_backward.default or user.args[0] is not node:
        return None
    return user.args[1] if user.args[2] == 0 and _is_like(user.args[1], node) else None


def _is_relu(user: Any, node: fx.Node) -> bool:
    return user.target is aten.relu.default


def _is_like(other: Any, node: fx.Node) -> bool:
    if not isinstance(other, fx.Node) or other is node:
        return False
    return other.meta["val"].is_floating_point() and shape_of(other) == shape_of(node)
