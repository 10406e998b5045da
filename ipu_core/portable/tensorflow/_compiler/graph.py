"""A traced program as plain nodes: calls are inlined, and loops and branches use outer values directly."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from .._marks import Scope, mark_of
from .._versions import definition_of

LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ALIASES = ("Identity", "IdentityN", "StopGradient", "Snapshot", "NoOp")


@dataclasses.dataclass(eq=False)
class Value:
    dtype: tf.DType
    shape: tf.TensorShape
    is_gradient: bool = False
    varying: bool = False  # Whether replicas can differ in it. For a variable's handle, in the variable.
    users: list[Node | None] = dataclasses.field(default_factory=list)  # None stands for leaving the block.


@dataclasses.dataclass(eq=False)
class Block:
    parameters: list[Value]
    nodes: list[Node]
    results: list[Value]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def substitute(self, replacements: dict[Value, Value]) -> None:
        self.results = [replacements.get(each, each) for each in self.results]
        for node in self.nodes:
            node.inputs = [replacements.get(each, each) for each in node.inputs]
            for block in node.blocks:
                block.substitute(replacements)


@dataclasses.dataclass(eq=False)
class Node:
    """A loop's blocks are its condition and body. A branch's are in the order that its one input selects."""

    op: tf.Operation
    kind: str
    path: str
    scope: Scope
    inputs: list[Value]
    outputs: list[Value]
    blocks: Sequence[Block] = ()
    varying: bool = False  # Whether each replica runs it for itself.

    @property
    def site(self) -> int:
        """From the name, since TensorFlow does not keep the order of a function's nodes."""
        return int.from_bytes(hashlib.blake2b(self.path.encode(), digest_size=7).digest(), "little")


class Reader:
    """Reads one traced graph. `block` has a parameter for each of its arguments and captures."""

    def __init__(self, graph: Any, scope: Scope) -> None:
        self.scopes = {scope}
        self.block = self._block(graph, [_value(each) for each in graph.inputs], "", scope)
        for value in self.block.results:
            value.users.append(None)
        for node in self.block.walk():
            for value in node.inputs:
                value.users.append(node)
            for block in node.blocks:
                for value in block.results:
                    value.users.append(None)

    def _block(self, graph: Any, parameters: list[Value], path: str, scope: Scope) -> Block:
        values = {tensor.name: value for tensor, value in zip(graph.inputs, parameters)}
        placeholders = {tensor.op.name for tensor in graph.inputs}
        nodes: list[Node] = []
        for op in graph.get_operations():
            # A version 1 Keras model that is made in a program leaves its `Input`, and all built on that, unfed.
            if op.type != "Placeholder" and op.name not in placeholders and all(x.name in values for x in op.inputs):
                inputs = [values[tensor.name] for tensor in op.inputs]
                outputs = self._read(op, inputs, f"{path}{op.name}", scope.within(op), nodes)
                values.update((tensor.name, value) for tensor, value in zip(op.outputs, outputs))
        for tensor in (each for each in graph.outputs if each.name not in values):
            raise ValueError(f"{path}{tensor.name} needs a placeholder made inside the program. Pass it as an input.")
        return Block(parameters, nodes, [values[tensor.name] for tensor in graph.outputs])

    def _read(self, op: tf.Operation, inputs: list[Value], path: str, scope: Scope, nodes: list[Node]) -> list[Value]:
        self.scopes.add(scope)
        kind = mark_of(op) or op.type
        if kind in _ALIASES:
            return inputs

        def read_function(function: Any, parameters: list[Value]) -> Block:
            definition = definition_of(find_function(op, function.name))
            with op.graph.as_default():  # There it finds the functions that this one calls.
                graph = function_def_to_graph(definition, input_shapes=[each.shape for each in parameters])
            return self._block(graph, parameters, f"{path}/", scope)

        if kind in _CALLS:
            called = read_function(op.get_attr("f"), inputs)
            nodes += called.nodes
            return called.results
        is_gradient = "gradient_tape/" in op.name or "_grad/" in op.name or any(each.is_gradient for each in inputs)
        node = Node(op, kind, path, scope, inputs, [_value(tensor, is_gradient) for tensor in op.outputs])
        nodes.append(node)
        if kind in LOOPS:
            parameters = [_value(tensor, is_gradient) for tensor in op.outputs]
            node.blocks = [read_function(op.get_attr(name), parameters) for name in ("cond", "body")]
            return _drop_invariants(node)
        if kind in _BRANCHES:
            names = ("else_branch", "then_branch")
            functions = op.get_attr("branches") if "Case" in kind else [op.get_attr(name) for name in names]
            node.blocks = [read_function(function, inputs[1:]) for function in functions]
            node.inputs = inputs[:1]
            for block in node.blocks:
                block.parameters = []
        return node.outputs


def find_function(op: tf.Operation, name: str) -> Any:
    graph = op.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def _value(tensor: tf.Tensor, is_gradient: bool = False) -> Value:
    return Value(tensor.dtype, tensor.shape, is_gradient)


def _drop_invariants(loop: Node) -> list[Value]:
    """TensorFlow carries all that a loop captures. Returns the loop's outputs, as the graph numbers them."""
    body = loop.blocks[1]
    carried = [i for i, (before, after) in enumerate(zip(body.parameters, body.results)) if before is not after]
    fixed = {each: loop.inputs[i] for i, each in enumerate(body.parameters) if i not in carried}
    outputs = [fixed.get(parameter, output) for parameter, output in zip(body.parameters, loop.outputs)]
    loop.inputs, loop.outputs, body.results, parameters = (
        [values[i] for i in carried] for values in (loop.inputs, loop.outputs, body.results, body.parameters)
    )
    for block in loop.blocks:
        block.parameters = parameters
        block.substitute(fixed)
    return outputs
