"""Placing operations on IPUs, and overriding the configured arithmetic for some of them."""

from __future__ import annotations

import contextlib
import operator
import re
import warnings
from typing import Any, ContextManager, Iterator

import tensorflow as tf

from .._compiler.program import is_tracing
from .._marks import scope
from .._sessions import watch_sessions
from .._variables import placing_variables

# What gives away a model, as against the arithmetic of its initialisers.
_HALF_WORK = ("MatMul", "BatchMatMulV2", "Conv2D", "AddV2", "Mul", "Sub", "RealDiv", "Sum", "Mean")


def device_ordinal(device: str) -> int:
    named = re.search(r"(?:^|/)(?:device:)?IPU(?::(\d+))?$", device, re.IGNORECASE)
    if not named:
        raise ValueError(f'{device!r} is not an IPU device, such as "/device:IPU:0".')
    return int(named[1] or 0)


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    variables = tf.compat.v1.get_variable_scope()
    if not tf.executing_eagerly() and not tf.inside_function():
        watch_sessions()
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() and not is_tracing() else None
    known = len(graph.get_operations()) if graph else 0
    with tf.compat.v1.variable_scope(variables, use_resource=True, auxiliary_name_scope=False), scope(
        device=device_ordinal(device)
    ), placing_variables():
        yield
    for op in graph.get_operations()[known:] if graph else ():
        if op.type in _HALF_WORK and op.outputs[0].dtype == tf.half and "Initializer" not in op.name:
            warnings.warn(
                f"{op.name} is outside any compiled program, so it runs in stock float16, not in the IPU's. "
                "Put it inside ipu_compiler.compile().",
                stacklevel=3,
            )
            break


def outside_compilation_scope(name: str = "outside") -> ContextManager[None]:
    """Its operations run on the host, in stock arithmetic."""
    return scope(host=True)


def ipu_shard(index: int) -> ContextManager[None]:
    if operator.index(index) < 0:
        raise ValueError(f"A shard's index cannot be negative, as {index} is.")
    return scope(shard=index)


def stochastic_rounding(override: bool) -> ContextManager[None]:
    return scope(stochastic=bool(override))


def partials_type(override_type: Any) -> ContextManager[None]:
    dtype = tf.as_dtype(override_type)
    if dtype not in (tf.half, tf.float32):
        raise ValueError(f"Partials are float16 or float32, not {dtype.name}.")
    return scope(half_partials=dtype == tf.half)
