"""Version 1 operations that are placed on an IPU, but are in no compiled program.

Graphcore's TensorFlow clusters those that a session's run needs, and compiles the clusters. So do we.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from ._compiler import kinds, traps
from ._compiler.program import programs_of, run_on_ipu
from ._marks import Scope, mark_of
from ._system import system

_ON_THE_HOST = ("VarHandleOp", "VariableV2", "Placeholder", "PlaceholderWithDefault", "IteratorV2", "PyFunc")


@functools.lru_cache(maxsize=None)
def watch_sessions() -> None:
    stock = BaseSession._do_run

    def _do_run(self: Any, handle: Any, targets: list[Any], fetches: list[Any], feeds: Any, *options: Any) -> Any:
        runs, is_first = vars(self).setdefault("_ipu_runs", {}), not vars(self)["_ipu_runs"]
        fed = frozenset(each.deref().name for each in feeds)
        key = (tuple(each.name for each in (*targets, *fetches)), fed, system.settings)
        if key not in runs:
            with _extending(self.graph):
                for program in programs_of(self.graph) if is_first else ():
                    program.follow_settings()
                runs[key] = _Clusters(self.graph, fed).substitute(targets, fetches)
        return stock(self, handle, *runs[key], feeds, *options)

    BaseSession._do_run = _do_run


@contextlib.contextmanager
def _extending(graph: Any) -> Iterator[None]:
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default(), graph.control_dependencies(None):
            yield
    finally:
        if was_final:
            graph.finalize()


class _Clusters:
    def __init__(self, graph: Any, fed: frozenset[str]) -> None:
        self._graph = graph
        self._fed = fed
        self._copies: dict[str, Any] = {}  # Of tensors and operations, by name.

    def substitute(self, targets: list[Any], fetches: list[Any]) -> tuple[list[Any], list[Any]]:
        needed = self._needed([*targets, *(each.op for each in fetches)])
        variables = tf.compat.v1.global_variables() + tf.compat.v1.local_variables()
        exempt = {*self._needed(each.initializer for each in variables), *(p.op for p in programs_of(self._graph))}
        placed = {op for op in needed if op not in exempt and _is_placed(op)}
        if not any(map(_differs_on_an_ipu, placed)):
            return targets, fetches
        for op in needed:
            if op.type in ("Merge", "RefMerge") or (
                op in placed and any(each.dtype._is_ref_dtype for each in op.inputs)
            ):
                raise NotImplementedError(
                    f"{op.name} is version 1 control flow or uses a reference variable, beside operations that are on "
                    "the IPU but in no compiled program. Put them inside ipu_compiler.compile()."
                )
        # Odd levels are clusters, and even ones lie between them on the host. Level 0 needs no change.
        levels: dict[Any, int] = {}
        for op in needed:
            level = max((levels[each] for each in self._sources(op)), default=0)
            levels[op] = level + (level % 2 != (op in placed))
        for level in range(1, max(levels.values()) + 1):
            ops = [op for op in needed if levels[op] == level]
            if level % 2:
                later = [each for op in needed if levels[op] > level for each in op.inputs]
                self._compile(ops, [each for each in (*later, *fetches) if levels.get(each.op) == level])
            else:
                _copy(ops, self._copies, self._fed, self._waits_for)
        return self._replaced(targets), self._replaced(fetches)

    def _compile(self, ops: Sequence[tf.Operation], outputs: Sequence[tf.Tensor]) -> None:
        outputs = [each for each in outputs if each.name not in self._fed]

        def cluster() -> list[Any]:
            copies = dict(self._copies)
            _copy(ops, copies, self._fed, lambda op: [])
            return [tf.no_op(), *(copies[each.name] for each in outputs)]

        inside = set(ops)
        before = [each for op in ops for each in op.control_inputs if each not in inside]
        with tf.control_dependencies(self._replaced(before)):
            done, *results = run_on_ipu(cluster)
        self._copies.update({op.name: done for op in ops})
        self._copies.update({tensor.name: result for tensor, result in zip(outputs, results)})

    def _waits_for(self, op: tf.Operation) -> list[Any]:
        return self._replaced(op.control_inputs)

    def _replaced(self, items: Iterable[Any]) -> list[Any]:
        return [self._copies.get(each.name, each) for each in items]

    def _sources(self, op: tf.Operation) -> list[tf.Operation]:
        return [*(each.op for each in op.inputs if each.name not in self._fed), *op.control_inputs]

    def _needed(self, wanted: Iterable[tf.Operation]) -> list[tf.Operation]:
        """In the order in which they were made."""
        found, waiting = set(), list(wanted)
        while waiting:
            op = waiting.pop()
            if op not in found:
                found.add(op)
                waiting += self._sources(op)
        return sorted(found, key=lambda op: op._id)


def _is_placed(op: tf.Operation) -> bool:
    scope = Scope().within(op)
    return (
        scope.device is not None and not scope.host and op.type not in _ON_THE_HOST and "CPU" not in op.device.upper()
    )


def _differs_on_an_ipu(op: tf.Operation) -> bool:
    if op.type in ("Const", "Identity", "NoOp", "ReadVariableOp"):
        return False
    has_halves = any(each.dtype == tf.half for each in (*op.inputs, *op.outputs))
    return has_halves or op.type in kinds.RANDOM or bool(mark_of(op)) or traps.is_trapping(system.settings)


def _copy(
    ops: Sequence[tf.Operation], copies: dict[str, Any], fed: frozenset[str], waits_for: Callable[..., list[Any]]
) -> None:
    graph = tf.compat.v1.get_default_graph()
    for op in ops:
        attrs = {name: attr for name, attr in op.node_def.attr.items() if name != "_class"}
        with graph.control_dependencies(waits_for(op)):
            inputs = [copies.get(each.name, each) for each in op.inputs]
            copy = copies[op.name] = graph._create_op_internal(op.type, inputs, name=op.name, attrs=attrs)
        copies.update({old.name: new for old, new in zip(op.outputs, copy.outputs) if old.name not in fed})
