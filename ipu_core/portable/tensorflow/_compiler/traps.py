"""Halting on a floating-point exception."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from .._system import SATURATED, Settings
from .graph import Node

# From finite operands, these give an infinity only by dividing by zero, or as good as.
_DIVISIONS = ("Div", "FloorDiv", "Inv", "Log", "Log1p", "RealDiv", "Reciprocal", "Rsqrt", "Xdivy", "Xlogy")


def is_trapping(settings: Settings) -> bool:
    return settings.trap_invalid or settings.trap_division or settings.trap_overflow


def add_traps(
    node: Node, inputs: Sequence[tf.Tensor], exact: tf.Tensor, counts: tf.Tensor | None, settings: Settings
) -> None:
    """`exact` is the result before any rounding to half, which `counts` describes.

    An operation that only passes on an operand's infinity or NaN raises nothing.
    """
    operands = [each for each in inputs if each.dtype.is_floating]
    from_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in operands]) if operands else True
    infinite = tf.reduce_any(tf.math.is_inf(exact)) & from_finite
    half_overflow = tf.constant(False) if counts is None else (counts[SATURATED] > 0) & from_finite
    is_division = node.kind in _DIVISIONS

    def trap(happened: Any, what: str) -> None:
        tf.raw_ops.Assert(condition=~happened, data=[f"Floating-point exception: {what} in {node.path}."])

    if settings.trap_division and is_division:
        trap(infinite, "a division by zero")
    if settings.trap_overflow:
        trap(half_overflow & ~infinite if is_division else half_overflow | infinite, "an overflow")
    if settings.trap_invalid:
        from_nan = tf.reduce_any([tf.reduce_any(tf.math.is_nan(each)) for each in operands]) if operands else False
        trap(tf.reduce_any(tf.math.is_nan(exact)) & tf.logical_not(from_nan), "an invalid operation")
        if settings.nan_on_overflow:
            trap(half_overflow, "an overflow to NaN")
