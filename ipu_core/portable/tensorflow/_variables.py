"""Which variables are on an IPU. XLA refuses a program that uses one on the host."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterable

import tensorflow as tf

from ipu_core.portable import strict


def placing_variables() -> ContextManager[None]:
    """The variables that are made inside this are on the IPU."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return contextlib.nullcontext()  # A version 1 graph places a variable with the operations that use it.
    return tf.variable_creator_scope(_create_on_ipu)


def mark_on_ipu(variable: Any) -> Any:
    variable.handle._is_on_an_ipu = True
    return variable


def require_on_ipu(handles: Iterable[Any], variables: Iterable[Any]) -> None:
    """`handles` may be any tensors. `variables` gives the names for the message."""
    for handle in handles:
        if _is_eager_variable(handle) and not getattr(handle, "_is_on_an_ipu", False):
            name = next((f" {each.name!r}" for each in variables if each.handle is handle), "")
            message = (
                f"The variable{name} was made outside any IPU scope, so it is on the CPU, where a program on the IPU "
                "cannot use it. Make it inside `with ipu.ipu_strategy.IPUStrategy().scope():`."
            )
            strict.breach("tensorflow variable on the host", tf.errors.InvalidArgumentError(None, None, message))


def _create_on_ipu(create: Callable[..., Any], **arguments: Any) -> Any:
    return mark_on_ipu(create(**arguments))


def _is_eager_variable(handle: Any) -> bool:
    # Iterators and tables are resources too, but have no handle data.
    is_resource = isinstance(handle, tf.__internal__.EagerTensor) and handle.dtype == tf.resource
    return is_resource and getattr(handle, "_handle_data", None) is not None
