"""Building one operation again, with its halves held in float32 and rounded as an IPU would round them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from .._system import ACTIVATIONS, GRADIENTS, STATE
from .._versions import add_function, anonymous_name
from . import kinds, partials, traps
from .graph import Node, Value, find_function
from .kernels import Mode, round_half
from .target import Target

# The chip's transcendental instructions are believed not to round stochastically.
_ALWAYS_NEAREST = ("Exp", "Log", "Sigmoid", "Tanh")
_BELOW_ONE = 1 - 2**-11
_HALF, _FLOAT = tf.half.as_datatype_enum, tf.float32.as_datatype_enum

Key = Callable[[], tf.Tensor]  # Built only if something draws on it.


def held(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype == tf.half else x


def stored(x: tf.Tensor, value: Value) -> tf.Tensor:
    return tf.cast(x, tf.half) if value.dtype == tf.half else x


class Arithmetic:
    """For the operations of one block."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._counts: list[list[tf.Tensor]] = [[], [], []]

    def counts(self) -> tf.Tensor | None:
        """The table of what rounding did, if anything was rounded."""
        if not any(self._counts):
            return None
        return tf.stack([tf.add_n(each) if each else tf.zeros(5, tf.int64) for each in self._counts])

    def build(self, node: Node, inputs: Sequence[tf.Tensor], key: Key) -> Sequence[tf.Tensor]:
        if kinds.updates_half_variables(node):
            return self._update(node, inputs, key)
        if kinds.exchanges_stored_values(node):
            return [held(each) for each in _copy(node, [stored(*pair) for pair in zip(inputs, node.inputs)])]
        if self._has_half_partials(node):
            shape = _copy(node, inputs, widen=True)[0].shape  # Nothing uses that copy, so it never runs.
            product, counts = partials.with_half_partials(node, inputs, shape, self._mode(node, key))
            self._note(node, inputs, product, counts)
            return [product]
        if node.kind in kinds.RANDOM:
            outputs = _draw(node, inputs, key())
        elif node.kind == "Const" and node.outputs[0].dtype == tf.half:
            outputs = [tf.constant(tf.make_ndarray(node.op.get_attr("value")).astype(np.float32))]
        else:
            outputs = _copy(node, inputs, widen=True)
        return self.finish(node, inputs, outputs, key)

    def finish(
        self, node: Node, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], key: Key
    ) -> list[tf.Tensor]:
        """Round the node's float32 results, where they stand for halves."""
        results = list(outputs)
        if not kinds.computes(node):
            return results
        for place, (exact, value) in enumerate(zip(outputs, node.outputs)):
            if value.dtype == tf.half and not _joins_its_bias(node):
                results[place] = self._round(node, inputs, exact, key, place)
                if node.kind.endswith(("RandomUniform", "RandomUniformV2")):
                    results[place] = tf.minimum(results[place], _BELOW_ONE)
            elif place == 0 and exact.dtype.is_floating:  # A fused norm's later results are scratch space.
                self._note(node, inputs, exact, None)
        return results

    def _update(self, node: Node, inputs: Sequence[tf.Tensor], key: Key) -> list[tf.Tensor]:
        """Run an update on float32 copies of its variables, and round each as it is stored."""
        handles = {place: each for place, each in enumerate(inputs) if each.dtype == tf.resource}
        arguments = list(inputs)
        before = {place: held(_read(handle, tf.half)) for place, handle in handles.items()}
        if node.kind in ("AssignAddVariableOp", "AssignSubVariableOp"):
            after = {0: before[0] + inputs[1] if "Add" in node.kind else before[0] - inputs[1]}
        else:
            for place, value in before.items():
                arguments[place] = tf.raw_ops.VarHandleOp(
                    dtype=tf.float32, shape=value.shape, shared_name=anonymous_name()
                )
                tf.raw_ops.AssignVariableOp(resource=arguments[place], value=value)
            _copy(node, arguments, widen=True)
            after = {place: _read(arguments[place], tf.float32) for place in handles}
        for place, handle in handles.items():
            rounded = self._round(node, [*inputs, *before.values()], after[place], key, place)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.cast(rounded, tf.half))
        return []

    def _round(self, node: Node, inputs: Sequence[tf.Tensor], exact: tf.Tensor, key: Key, place: int) -> tf.Tensor:
        rounded, counts = round_half(exact, self._mode(node, key, place))
        self._note(node, inputs, exact, counts)
        return rounded

    def _note(self, node: Node, inputs: Sequence[tf.Tensor], exact: tf.Tensor, counts: tf.Tensor | None) -> None:
        if counts is not None:
            self._counts[_role(node)].append(counts)
        if traps.is_trapping(self._target.settings):
            traps.add_traps(node, inputs, exact, counts, self._target.settings)

    def _mode(self, node: Node, key: Key, place: int = 0) -> Mode:
        stochastic = self._target.is_stochastic(node) and node.kind not in _ALWAYS_NEAREST
        return Mode(key() if stochastic else None, node.site + place, self._target.settings.nan_on_overflow)

    def _has_half_partials(self, node: Node) -> bool:
        settings = self._target.settings
        if node.kind in partials.MATMULS:
            default = settings.half_matmul_partials
        elif partials.is_convolution(node):
            default = settings.half_convolution_partials
        else:
            return False
        wanted = default if node.scope.half_partials is None else node.scope.half_partials
        return bool(wanted) and node.outputs[0].dtype == tf.half


def _role(node: Node) -> int:
    if not node.outputs or any(user and user.kind == "AssignVariableOp" for user in node.outputs[0].users):
        return STATE
    return GRADIENTS if node.outputs[0].is_gradient else ACTIVATIONS


def _joins_its_bias(node: Node) -> bool:
    """A product with float partials and its bias are rounded once, as on the PyTorch side."""
    if node.kind not in partials.MATMULS and not partials.is_convolution(node):
        return False
    while True:
        users = [user for user in node.outputs[0].users if not (user and user.kind in kinds.SHAPES)]
        if len(users) != 1 or users[0] is None:
            return False
        node = users[0]
        if node.kind != "Reshape":
            return node.kind == "BiasAdd"


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _draw(node: Node, inputs: Sequence[tf.Tensor], key: tf.Tensor) -> Sequence[tf.Tensor]:
    arguments: dict[str, Any] = {each.name: tensor for each, tensor in zip(node.op.op_def.input_arg, inputs)}
    dtype = node.outputs[0].dtype
    if node.kind != "RandomUniformInt":
        arguments["output_dtype" if node.kind == "Multinomial" else "dtype"] = tf.float32 if dtype == tf.half else dtype
    return [getattr(tf.raw_ops, kinds.RANDOM[node.kind])(seed=tf.stack([key, node.site]), **arguments)]


def _copy(node: Node, inputs: Sequence[tf.Tensor], widen: bool = False) -> Sequence[tf.Tensor]:
    """The same operation in the current graph, without its device or its private attributes."""
    graph = tf.compat.v1.get_default_graph()
    attrs = {name: attr for name, attr in node.op.node_def.attr.items() if not name.startswith("_")}
    for attr in attrs.values():
        holds = attr.WhichOneof("value")
        if widen and holds == "type" and attr.type == _HALF:
            attr.type = _FLOAT
        elif widen and holds == "list" and _HALF in attr.list.type:
            attr.list.type[:] = [_FLOAT if each == _HALF else each for each in attr.list.type]
        elif holds == "func":
            add_function(graph, find_function(node.op, attr.func.name))
    return graph._create_op_internal(node.op.type, list(inputs), name=node.op.name, attrs=attrs).outputs
