"""Loops that run on the device, as one graph loop."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from .._calling import as_list, call_with_infeed, returned_tensors
from .._compiler.program import run_on_ipu


def repeat(
    n: Any, body: Callable[..., Any], inputs: Any = None, infeed_queue: Any = None, use_while_v1: bool = True
) -> Any:
    """Run `body(*carried, *infeed element)` n times. Returns the one carried tensor, a list, or an operation."""
    return run_on_ipu(lambda: _loop(None, body, inputs, infeed_queue, n))


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: Any = None,
    maximum_iterations: Any = None,
    use_while_v1: bool = True,
) -> Any:
    """As `repeat`, for as long as `condition(*carried)` holds. Both versions of graph loop give the same results."""
    return run_on_ipu(lambda: _loop(condition, body, inputs, infeed_queue, maximum_iterations))


def _loop(
    condition: Callable[..., Any] | None, body: Callable[..., Any], inputs: Any, infeed_queue: Any, limit: Any
) -> Any:
    initial = [tf.convert_to_tensor(each) for each in as_list(inputs)]

    def goes_on(count: tf.Tensor, *carried: tf.Tensor) -> tf.Tensor:
        wanted = True if condition is None else call_with_infeed(condition, carried, None, "The loop's condition")
        return tf.logical_and(wanted, True if limit is None else count < tf.cast(limit, tf.int64))

    def step(count: tf.Tensor, *carried: tf.Tensor) -> list[tf.Tensor]:
        role = "The loop's body"
        results = returned_tensors(call_with_infeed(body, carried, infeed_queue, role), role)
        expected, found = ([each.dtype.base_dtype.name for each in values] for values in (carried, results))
        if expected != found:
            raise TypeError(f"The loop carries tensors of {expected}, but its body returns {found}.")
        return [count + 1, *results]

    count, *final = tf.while_loop(goes_on, step, [tf.constant(0, tf.int64), *initial], parallel_iterations=1)
    return tf.group(count) if not final else final[0] if len(final) == 1 else final
