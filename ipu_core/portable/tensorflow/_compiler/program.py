"""A device program: traced once, and compiled for the IPUs as they are configured."""

from __future__ import annotations

import contextvars
from typing import Any, Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.lift_to_graph import lift_to_graph
from tensorflow.python.framework.func_graph import func_graph_from_py_func

from ipu_core.portable import strict

from .._marks import current_scope
from .._system import system, uses_ipu_model
from .._variables import require_on_ipu
from .._versions import is_symbolic
from . import kinds, replicas
from .arithmetic import held, stored
from .graph import Reader
from .replay import Held, Replay
from .stock_rounding import signed
from .target import Target, target_for

_tracing: contextvars.ContextVar[Program | None] = contextvars.ContextVar("tracing", default=None)
# A collection whose key is no string is left out of a saved graph.
_PROGRAMS, _SOURCE = ("ipu_programs",), ("ipu_source",)


def is_tracing() -> bool:
    return _tracing.get() is not None


def around_each_call(before: Callable[[], None], after: Callable[[], None] | None) -> None:
    """Have the host run these checks whenever the program that is being traced is called."""
    program = _tracing.get()
    if program is not None:
        program.before.append(before)
        program.after += [after] if after else []


def run_on_ipu(computation: Callable[[], Any], must_be_placed: bool = False) -> Any:
    """What `computation` returns, as computed on the IPU. Each operation in it becomes one that runs the program."""
    if is_tracing():
        return computation()
    program = Program(computation)
    if must_be_placed and not program.is_placed:
        raise Exception(
            "Nothing in this computation is placed on an IPU. Build it, or call compile(), inside "
            '`with ipu.scopes.ipu_scope("/device:IPU:0"):`.'
        )
    return program.call()


class Program:
    def __init__(self, computation: Callable[[], Any]) -> None:
        self._scope = current_scope()
        self._returned: Any = None
        self.op: tf.Operation | None = None  # What calls it in a version 1 graph.
        self._target: Target | None = None
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []

        def flat_computation() -> list[tf.Tensor]:
            with tf.variable_creator_scope(_initialise_on_host):
                self._returned = computation()
            return [tf.convert_to_tensor(each) for each in _flatten(self._returned) if _is_value(each)]

        token = _tracing.set(self)
        try:
            self._traced = func_graph_from_py_func("ipu_program", flat_computation, (), {})
        finally:
            _tracing.reset(token)
        self._reader: Reader | None = Reader(self._traced, self._scope)
        self._scopes = self._reader.scopes
        if self.is_placed:
            self.before.append(_require_configuration)
            captures = zip(self._reader.block.parameters, self._traced.external_captures)
            used = [tensor for value, tensor in captures if any(node and not node.scope.host for node in value.users)]
            require_on_ipu(used, self._traced.variables)

    @property
    def is_placed(self) -> bool:
        return any(scope.device is not None for scope in self._scopes)

    def call(self) -> Any:
        done, *tensors = self._compile()()
        in_order = iter(tensors)
        finished = None if tf.executing_eagerly() else tf.group(done)
        if not tf.executing_eagerly() and not tf.inside_function():
            self.op = done.op
            self.op.graph.add_to_collection(_PROGRAMS, self)
        flat = [
            next(in_order) if _is_value(each) else None if each is None else finished
            for each in _flatten(self._returned)
        ]
        return tf.nest.pack_sequence_as(self._returned, flat, expand_composites=True)

    def follow_settings(self) -> None:
        """A version 1 script may configure the IPUs after it has built its graph."""
        if self.op is not None and self._current_target() != self._target:
            function = self._compile()
            function.add_to_graph()
            self.op._set_func_attr("f", function.name)

    def _current_target(self) -> Target:
        return target_for(self._scopes, system.settings)

    def _compile(self) -> Any:
        target = self._target = self._current_target()
        block = (self._reader or Reader(self._traced, self._scope)).block
        self._reader = None  # The marks below are for this target alone.
        replicas.mark_varying(block, target)
        draws = any(
            node.kind in kinds.RANDOM or (target.is_stochastic(node) and kinds.rounds(node)) for node in block.walk()
        )
        scopes, before = self._scopes, self.before

        def begin() -> np.ndarray:
            if target_for(scopes, system.settings) != target:
                raise RuntimeError(
                    "The IPUs were configured anew after this program was compiled. Call configure_ipu_system() "
                    "before running anything, or build the tf.function or the session again."
                )
            for check in before:
                check()
            return np.array(signed(system.next_key()) if draws else 0, np.int64)

        def compiled() -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            graph.add_to_collection(_SOURCE, self._traced)  # It keeps alive the Python functions that it calls.
            captures = [graph.capture(each) for each in self._traced.external_captures]
            key = tf.ensure_shape(tf.numpy_function(begin, [], tf.int64), [])
            with tf.control_dependencies([key]):
                values: dict[Any, Held] = {}
                replicated = []
                for value, tensor in zip(block.parameters, captures):
                    if value.varying:
                        handles, as_left = replicas.replicate_variable(tensor, target.replicas)
                        replicated.append((tensor, as_left))
                    values[value] = dict(enumerate(handles)) if value.varying else held(tensor)
                replay = Replay(target, values, range(target.replicas), lambda: key)
                replay.run(block)
                for handle, as_left in replicated:
                    replicas.remember_variable(handle, as_left)
            for check in self.after:
                with tf.control_dependencies([op for op in graph.get_operations() if op._is_stateful]):
                    tf.numpy_function(check, [], [])
            return [key, *(stored(replay.get(value, 0), value) for value in block.results)]

        return tf.function(compiled, autograph=False).get_concrete_function()


def programs_of(graph: tf.Graph) -> list[Program]:
    return graph.get_collection(_PROGRAMS)


def _require_configuration() -> None:
    if not system.is_configured and not uses_ipu_model():
        message = "No IPU has been configured. Call IPUConfig's configure_ipu_system() before running a program."
        strict.breach("tensorflow IPUs not configured", RuntimeError(message))


def _follow_settings() -> None:
    for program in programs_of(tf.compat.v1.get_default_graph()):
        program.follow_settings()


system.on_change.append(_follow_settings)


def _flatten(structure: Any) -> list[Any]:
    return tf.nest.flatten(structure, expand_composites=True)


def _is_value(item: Any) -> bool:
    return item is not None and not isinstance(item, tf.Operation)


def _initialise_on_host(create: Callable[..., Any], **arguments: Any) -> Any:
    """A variable made inside a program outlives it, so its initial value has to be computed outside."""
    initial: Any = arguments.get("initial_value")
    if is_symbolic(initial) and initial.graph.building_function:
        with tf.init_scope():
            if not tf.executing_eagerly():
                arguments["initial_value"] = lift_to_graph([initial], tf.compat.v1.get_default_graph())[initial]
    return create(**arguments)
