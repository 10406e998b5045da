"""`IPUStrategy`: running a `tf.function` on the IPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from .._compiler.program import run_on_ipu
from .._keras import extend_keras
from .._keras.state import current_strategy
from .._marks import current_scope, scope
from .._summing import all_reduce_sums
from .._system import system
from .._variables import placing_variables, require_on_ipu
from .._versions import Function
from .ipu_infeed_queue import require_static_shapes
from .scopes import device_ordinal


class IPUStrategyV1:
    num_replicas_in_sync = 1  # Even when replicated, as on an IPU.

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        self._device = device_ordinal(ipu_device)
        self._has_infeeds = enable_dataset_iterators
        self._extends_keras = enable_keras_extensions
        self._programs: dict[Any, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A Keras model that is made inside it trains, evaluates and predicts on the IPU."""
        if self._extends_keras:
            extend_keras()
        token = current_strategy.set(self if self._extends_keras else None)
        try:
            with scope(device=self._device), placing_variables():
                yield
        finally:
            current_strategy.reset(token)

    # The strategy has one replica in TensorFlow's eyes, so the default strategy's answers are right.

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        return tf.distribute.get_strategy().reduce(reduce_op, value, axis)

    def experimental_local_results(self, value: Any) -> tuple[Any]:
        return (value,)

    def experimental_distribute_dataset(self, dataset: Any) -> Any:
        return dataset

    def run(self, fn: Callable[..., Any], args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        """Compiles `fn` on its first call with these shapes, and runs it."""
        kwargs = kwargs or {}
        _refuse_doubles((args, kwargs), "input")
        variables = [each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.Variable)]
        require_on_ipu([each.handle for each in variables], variables)
        for iterator in (each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.data.Iterator)):
            if not self._has_infeeds:
                raise ValueError("With enable_dataset_iterators=False an iterator is no infeed. Use IPUInfeedQueue.")
            require_static_shapes(iterator.element_spec)
        with self.scope():
            if not tf.executing_eagerly():
                return _run(fn, *args, **kwargs)
            if not isinstance(fn, (Function, tf.types.experimental.ConcreteFunction)):
                raise ValueError("IPUStrategy.run() needs a tf.function, since an IPU cannot run eagerly.")
            compiled_for = (fn, current_scope(), system.settings, system.counting)
            if compiled_for not in self._programs:
                self._programs[compiled_for] = tf.function(functools.partial(_run, fn), autograph=False)
            return self._programs[compiled_for](*args, **kwargs)


IPUStrategy = IPUStrategyV1


def _run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def program() -> Any:
        with all_reduce_sums(True):
            outputs = fn(*args, **kwargs)
        _refuse_doubles(outputs, "output")
        return outputs

    return run_on_ipu(program)


def _refuse_doubles(values: Any, role: str) -> None:
    for value in tf.nest.flatten(values):
        if (tf.is_tensor(value) or isinstance(value, (np.ndarray, np.generic))) and getattr(value, "dtype", None) in (
            tf.float64,
            np.float64,
        ):
            raise TypeError(f"An IPU has no float64, but an {role} of shape {value.shape} is one. Cast it to float32.")
