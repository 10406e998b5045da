"""Finding where replicas can differ, so that all else is computed and stored once."""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from .._marks import GATHER, INDEX, SUM
from . import kinds
from .graph import LOOPS, Block, Node, Value
from .target import Target

_names = itertools.count()


def mark_varying(program: Block, target: Target) -> None:
    """Marks only spread, through loops and variables, so they are passed on until none is new."""
    marker = _Marker(target)
    while marker.changed and target.all_replicas > 1:
        marker.changed = False
        marker.visit(program, apart=False)


class _Marker:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.changed = True

    def visit(self, block: Block, apart: bool) -> None:
        """`apart`: the replicas may have taken different paths to get here."""
        for node in block.nodes:
            if node.kind in (SUM, GATHER):
                if apart:
                    raise ValueError(
                        f"{node.path} needs all replicas (it is a cross-replica sum or an outfeed), but is inside a "
                        "loop or branch whose condition can differ between them."
                    )
                if node.kind == SUM and self._draws_its_own(node):
                    self._mark([node, *node.outputs])
            elif node.blocks:
                self._visit_control_flow(node, apart)
            elif apart or any(each.varying for each in node.inputs) or self._draws_its_own(node):
                written = [each for each in node.inputs if each.dtype == tf.resource and kinds.writes_variables(node)]
                self._mark([node, *node.outputs, *written])

    def _visit_control_flow(self, node: Node, apart: bool) -> None:
        is_loop = node.kind in LOOPS
        if apart or (node.blocks[0].results if is_loop else node.inputs)[0].varying:
            self._mark([node])
        sources = [node.inputs, node.blocks[1].results] if is_loop else [each.results for each in node.blocks]
        for place, output in enumerate(node.outputs):
            if node.varying or any(values[place].varying for values in sources):
                self._mark([output, *node.blocks[0].parameters[place : place + 1]])
        for block in node.blocks:
            self.visit(block, node.varying)

    def _draws_its_own(self, node: Node) -> bool:
        target = self._target
        if node.kind in kinds.RANDOM:
            return not target.settings.identical_seeds
        if node.kind == INDEX or node.kind.startswith(("IteratorGetNext", "Random")):
            return True
        return not target.replicas_round_equal_values_alike and kinds.rounds(node) and target.is_stochastic(node)

    def _mark(self, items: Iterable[Node | Value]) -> None:
        for item in items:
            self.changed |= not item.varying
            item.varying = True


def replicate_variable(handle: tf.Tensor, replicas: int) -> tuple[Sequence[tf.Tensor], tf.Tensor]:
    """A handle for each replica, and one in which to leave replica 0's value when the program ends.

    Replica 0 has the variable itself. The others keep their values between calls, unless it has been written since.
    """
    (stored,) = get_eager_safe_handle_data(handle).shape_and_type
    dtype, name = tf.as_dtype(stored.dtype), f"ipu_replica_{next(_names)}"
    as_left, *copies = (
        tf.raw_ops.VarHandleOp(dtype=dtype, shape=stored.shape, shared_name=f"{name}_{number}")
        for number in range(replicas)
    )
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)

    def broadcast() -> None:
        for copy in copies:
            tf.raw_ops.AssignVariableOp(resource=copy, value=value)

    is_as_left = tf.cond(
        tf.raw_ops.VarIsInitializedOp(resource=as_left),
        lambda: tf.reduce_all(tf.equal(tf.raw_ops.ReadVariableOp(resource=as_left, dtype=dtype), value)),
        lambda: tf.constant(False),
    )
    tf.cond(is_as_left, lambda: None, broadcast)
    return [handle, *copies], as_left


def remember_variable(handle: tf.Tensor, as_left: tf.Tensor) -> None:
    dtype = get_eager_safe_handle_data(handle).shape_and_type[0].dtype
    tf.raw_ops.AssignVariableOp(resource=as_left, value=tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
