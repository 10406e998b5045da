"""Compiling a computation for the IPU."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from .._calling import call_with_infeed, returned_tensors
from .._compiler.program import run_on_ipu


def compile(computation: Callable[..., Any], inputs: Any = None) -> Any:
    """Returns the outputs to fetch: a list of tensors, a nested structure as it is, or else an operation."""
    if inputs is not None and not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, with an entry for each argument, not a {type(inputs).__name__}.")

    def program() -> Any:
        arguments = tf.nest.map_structure(tf.convert_to_tensor, list(inputs or ()))
        returned = call_with_infeed(computation, arguments, None, "The computation")
        items = returned if isinstance(returned, (list, tuple)) else ()
        if isinstance(returned, dict) or any(map(tf.nest.is_nested, items)):
            return returned
        return returned_tensors(returned, "The computation") or tf.no_op()

    return run_on_ipu(program, must_be_placed=True)
