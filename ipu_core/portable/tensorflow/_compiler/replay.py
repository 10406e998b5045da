"""Building a whole program again: its loops and branches stay graph ones, and its replicas run in step.

Order needs no care here. The nodes come in an order that respects their control edges, and a `tf.function` keeps
stateful operations in the order in which they were made.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Sequence, Union

import tensorflow as tf

from .._marks import GATHER, INDEX, SUM
from .._system import system
from .arithmetic import Arithmetic
from .graph import LOOPS, Block, Node, Value
from .processes import in_rounds, sum_over_processes
from .stock_rounding import fold
from .target import Target

Held = Union[tf.Tensor, Dict[int, tf.Tensor]]  # One tensor for all replicas, or one for each.


class Replay:
    """Builds one block. `key` gives the key for what is the same on all replicas."""

    def __init__(
        self,
        target: Target,
        values: dict[Value, Held],
        replicas: Sequence[int],
        key: Callable[[], tf.Tensor],
        outermost_iteration: tf.Tensor | None = None,
    ) -> None:
        self._target = target
        self._values = values
        self._replicas = replicas
        self._outermost_iteration = outermost_iteration
        self._arithmetic = Arithmetic(target)
        self._graph = tf.compat.v1.get_default_graph()
        self._make_key = key
        self._keys: dict[int | None, tf.Tensor] = {}

    def run(self, block: Block) -> None:
        for nodes, sums in in_rounds(block.nodes) if self._target.settings.processes > 1 else [(block.nodes, [])]:
            for node in nodes:
                if node.blocks:
                    self._control_flow(node)
                else:
                    self._operation(node)
            totals = sum_over_processes([tf.add_n(self._parts(node)) for node in sums])
            for node, total in zip(sums, totals):
                self._operation(node, total)
        counts = self._arithmetic.counts() if system.counting else None
        if counts is not None:
            iteration = 0 if self._outermost_iteration is None else self._outermost_iteration
            tf.numpy_function(system.add_counts, [iteration, counts], [])

    def get(self, value: Value, replica: int) -> tf.Tensor:
        tensors = self._values[value]
        return tensors[replica] if isinstance(tensors, dict) else tensors

    def _parts(self, node: Node) -> list[tf.Tensor]:
        return [self.get(node.inputs[0], replica) for replica in self._replicas]

    def _operation(self, node: Node, joined: tf.Tensor | None = None) -> None:
        """`joined` is a sum over all processes. One that comes without it is of a value that they all have."""
        parts = self._parts(node) if node.kind in (SUM, GATHER) else []
        if parts and joined is None:
            joined = tf.add_n(parts * self._target.settings.processes) if node.kind == SUM else tf.concat(parts, axis=0)
        for replica in self._replicas if node.varying else self._replicas[:1]:
            own = node.varying and not self._target.settings.identical_seeds
            key = functools.partial(self._key, replica if own else None)
            if node.kind in (SUM, GATHER):
                outputs: Sequence[tf.Tensor] = self._arithmetic.finish(node, parts, [joined], key)
            elif node.kind == INDEX:
                outputs = [tf.constant(self._target.number_among_all(replica))]
            else:
                outputs = self._arithmetic.build(node, [self.get(each, replica) for each in node.inputs], key)
                for tensor, value in zip(outputs, node.outputs):
                    tensor.set_shape(value.shape)
            self._set([(value, replica) for value in node.outputs], outputs)

    def _control_flow(self, node: Node) -> None:
        for replicas in [[each] for each in self._replicas] if node.varying else [self._replicas]:
            build = self._loop if node.kind in LOOPS else self._branch
            self._set(_slots(node.outputs, node.outputs, replicas), build(node, replicas))

    def _loop(self, node: Node, replicas: Sequence[int]) -> Sequence[tf.Tensor]:
        condition, body = node.blocks

        def run(block: Block, iteration: tf.Tensor, carried: Sequence[tf.Tensor]) -> Replay:
            site = node.site + (block is condition)
            outermost = iteration if self._outermost_iteration is None else self._outermost_iteration
            inner = self._inner(replicas, lambda: fold(fold(self._key(None), site), iteration), outermost)
            inner._set(_slots(block.parameters, node.outputs, replicas), carried)
            inner.run(block)
            return inner

        def goes_on(iteration: tf.Tensor, *carried: tf.Tensor) -> tf.Tensor:
            return run(condition, iteration, carried).get(condition.results[0], replicas[0])

        def step(iteration: tf.Tensor, *carried: tf.Tensor) -> list[tf.Tensor]:
            inner = run(body, iteration, carried)
            return [iteration + 1, *(inner.get(*slot) for slot in _slots(body.results, node.outputs, replicas))]

        initial = [tf.constant(0, tf.int64), *(self.get(*slot) for slot in _slots(node.inputs, node.outputs, replicas))]
        shapes = [tf.TensorShape([]), *(value.shape for value, _ in _slots(node.outputs, node.outputs, replicas))]
        return tf.while_loop(goes_on, step, initial, shape_invariants=shapes, parallel_iterations=1)[1:]

    def _branch(self, node: Node, replicas: Sequence[int]) -> Sequence[tf.Tensor]:
        def run(number: int) -> list[tf.Tensor]:
            inner = self._inner(replicas, lambda: fold(self._key(None), number), self._outermost_iteration)
            block = node.blocks[number]
            inner.run(block)
            # With no result at all, TensorFlow would not return a list.
            return [tf.constant(0), *(inner.get(*slot) for slot in _slots(block.results, node.outputs, replicas))]

        branches = [functools.partial(run, number) for number in range(len(node.blocks))]
        choice = self.get(node.inputs[0], replicas[0])
        if "Case" in node.kind:
            return tf.nest.flatten(tf.switch_case(choice, branches))[1:]
        return tf.nest.flatten(tf.cond(tf.cast(choice, tf.bool), branches[1], branches[0]))[1:]

    def _inner(self, replicas: Sequence[int], key: Callable[[], tf.Tensor], iteration: tf.Tensor | None) -> Replay:
        return Replay(self._target, dict(self._values), replicas, key, iteration)

    def _set(self, slots: Sequence[tuple[Value, int]], tensors: Sequence[tf.Tensor]) -> None:
        for (value, replica), tensor in zip(slots, tensors):
            if value.varying:
                by_replica: Any = self._values.setdefault(value, {})
                by_replica[replica] = tensor
            else:
                self._values[value] = tensor

    def _key(self, replica: int | None) -> tf.Tensor:
        if replica not in self._keys:
            with self._graph.as_default():  # An inner block may be the first to ask.
                if replica is None:
                    self._keys[replica] = self._make_key()
                else:
                    self._keys[replica] = fold(self._key(None), self._target.number_among_all(replica))
        return self._keys[replica]


def _slots(values: Sequence[Value], like: Sequence[Value], replicas: Sequence[int]) -> list[tuple[Value, int]]:
    """Each value once, or once for each replica if its counterpart in `like` varies."""
    return [
        (value, replica)
        for value, counterpart in zip(values, like)
        for replica in (replicas if counterpart.varying else replicas[:1])
    ]
