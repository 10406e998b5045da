"""`IPUStrategy`: running a `tf.function` on the IPU."""

from __future__ import annotations

import functools
from typing import Any, Callable, ContextManager

import numpy as np
import tensorflow as tf

from .._calling import library_function
from .._compiler.program import run_on_ipu
from .._marks import current_scope, scope
from .._system import system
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
        self._programs: dict[Any, Callable[..., Any]] = {}

    def scope(self) -> ContextManager[None]:
        return scope(device=self._device)

    @library_function
    def run(self, fn: Callable[..., Any], args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        """Compiles `fn` on its first call with these shapes, and runs it."""
        kwargs = kwargs or {}
        _refuse_doubles((args, kwargs), "input")
        with self.scope():
            if not tf.executing_eagerly():
                return _run(fn, *args, **kwargs)
            if not isinstance(fn, (tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction)):
                raise ValueError("IPUStrategy.run() needs a tf.function, since an IPU cannot run eagerly.")
            compiled_for = (fn, current_scope(), system.settings, system.counting)
            if compiled_for not in self._programs:
                self._programs[compiled_for] = tf.function(functools.partial(_run, fn), autograph=False)
            return self._programs[compiled_for](*args, **kwargs)


IPUStrategy = IPUStrategyV1


def _run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def program() -> Any:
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
