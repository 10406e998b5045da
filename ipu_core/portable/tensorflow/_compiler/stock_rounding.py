"""The hash of `numerics/keys.py` and the rounding of `numerics/torch_rounding.py`, in TensorFlow's own operations."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_core.numerics.keys import ODD_STEP, OTHER_STEP

_LEAST_NORMAL_HALF = 0x38800000
_LARGE_HALF = 0x45FFE000
_LARGEST_HALF = 0x477FE000
_INFINITY = 0x7F800000
_QUIET_NAN = 0x7FC00000
_LOW_WORD = 0xFFFFFFFF

_and, _or, _xor = tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor


def signed(key: int) -> int:
    """Keys are held as int64, whose arithmetic wraps as uint64's does and has kernels on every device."""
    return (key + 2**63) % 2**64 - 2**63


def fold(key: tf.Tensor, value: Any) -> tf.Tensor:
    value = tf.cast(value, tf.int64) if tf.is_tensor(value) else value
    key = (key + 1) * signed(0x9E3779B97F4A7C15) + value
    key = _xor(key, _shift_down(key, 30)) * signed(0xBF58476D1CE4E5B9)
    key = _xor(key, _shift_down(key, 27)) * signed(0x94D049BB133111EB)
    return _xor(key, _shift_down(key, 31))


def round_half(x: tf.Tensor, key: tf.Tensor | None, site: int, nan_on_overflow: bool) -> tuple[tf.Tensor, tf.Tensor]:
    bits = tf.bitcast(x, tf.int32)
    magnitude = _and(bits, 0x7FFFFFFF)
    nan = magnitude > _INFINITY
    random = None if key is None else _random_bits(x, fold(key, site))

    nudge = _and(_shift_down(magnitude, 13), 1) + 0xFFF if random is None else _shift_down(random, 11)
    normal = _and(tf.minimum(magnitude, _INFINITY) + nudge, ~0x1FFF)

    steps = tf.bitcast(tf.minimum(magnitude, _LEAST_NORMAL_HALF), tf.float32) * 2.0**24
    if random is None:
        whole = tf.math.rint(steps)
    else:
        whole = tf.floor(steps)
        whole += tf.cast(_shift_down(tf.cast((steps - whole) * 2.0**24, tf.int32) + random, 24), tf.float32)
    rounded = tf.where(magnitude < _LEAST_NORMAL_HALF, tf.bitcast(whole * 2.0**-24, tf.int32), normal)

    beyond = rounded > _LARGEST_HALF
    bounded = tf.where(beyond, _QUIET_NAN if nan_on_overflow else _LARGEST_HALF, rounded)
    values = tf.bitcast(tf.where(nan, bits, _or(bounded, _xor(bits, magnitude))), tf.float32)
    masks = [beyond & ~nan, tf.equal(rounded, 0) & (magnitude > 0), (rounded > _LARGE_HALF) & ~nan, nan]
    return values, tf.stack([tf.size(x, tf.int64), *map(tf.math.count_nonzero, masks)])


def _random_bits(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The top 24 of each element's 32 bits."""
    indices = tf.reshape(tf.range(tf.size(x, tf.int64)), tf.shape(x))
    odd = _and(indices * ODD_STEP + _or(seed, 1), _LOW_WORD)
    other = indices * OTHER_STEP + _shift_down(seed, 32)
    return tf.cast(_shift_down(_and(_xor(other, _shift_down(odd, 16)) * odd, _LOW_WORD), 8), tf.int32)


def _shift_down(x: tf.Tensor, places: int) -> tf.Tensor:
    """Without the sign extension of `right_shift`."""
    return _and(tf.bitwise.right_shift(x, places), (1 << (8 * x.dtype.size - places)) - 1)
