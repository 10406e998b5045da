"""The SDK's own operations, in TensorFlow's. `ipu/__init__.py` gives each its place, such as `ipu.nn_ops.gelu`."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from .._marks import INDEX, across_replicas


def dropout(x: Any, rate: float = 0.5, noise_shape: Any = None, seed: Any = None, name: str | None = None) -> tf.Tensor:
    """With a `seed` of two integers the mask is always the same. Without one it follows the IPU's seed."""
    if seed is None:
        return tf.nn.dropout(x, rate, noise_shape, name=name)
    return tf.nn.experimental.stateless_dropout(x, rate, seed, noise_shape=noise_shape, name=name)


def gelu(x: Any, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    return _fused(functools.partial(tf.nn.gelu, approximate=approximate, name=name), x)


def swish(x: Any, name: str | None = None) -> tf.Tensor:
    return _fused(lambda x: tf.multiply(x, tf.sigmoid(x), name), x)


def hard_sigmoid(x: Any, name: str | None = None) -> tf.Tensor:
    return _fused(lambda x: tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0, name), x)


def softmax(x: Any, stable: bool = False, name: str | None = None) -> tf.Tensor:
    """Always the stable one, which differs from the other only where that overflows."""
    return tf.nn.softmax(x, name=name)


def stable_softmax(x: Any, name: str | None = None) -> tf.Tensor:
    return softmax(x, True, name)


def embedding_lookup(
    params: Any, ids: Any, serialization_factor: int = 1, indices_are_sorted: bool = False, name: str | None = None
) -> tf.Tensor:
    if params.shape[0] % serialization_factor:
        raise ValueError(f"serialization_factor={serialization_factor} must divide the {params.shape[0]} rows.")
    return tf.gather(params, ids, name=name)


def group_norm(
    inputs: Any,
    groups: int = 2,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = 1.53e-5,
    param_initializers: dict[str, Any] | None = None,
    reuse: Any = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
    strided_channel_grouping: bool = True,
) -> tf.Tensor:
    """Makes `beta` and `gamma` with `get_variable`. Strided grouping puts channel c in group c % groups."""
    if not training:
        raise NotImplementedError("Only training=True is emulated, which normalises by the input's own statistics.")
    x = tf.experimental.numpy.moveaxis(tf.convert_to_tensor(inputs), channels_axis, -1)
    shape = x.shape.as_list()
    channels = shape[-1]
    if channels % groups:
        raise ValueError(f"{groups} groups cannot share {channels} channels.")
    v1, given = tf.compat.v1, param_initializers or {}

    def parameter(name: str, wanted: bool, neutral: float) -> Any:
        if not wanted:
            return neutral
        initializer = given.get(name, v1.constant_initializer(neutral))
        variable = v1.get_variable(name, [channels], x.dtype, initializer, trainable=trainable)
        named = variables_collections
        v1.add_to_collections((named.get(name) if isinstance(named, dict) else named) or [], variable)
        return tf.cast(variable, tf.float32)

    def normalise(x: tf.Tensor) -> tf.Tensor:
        split = [channels // groups, groups] if strided_channel_grouping else [groups, channels // groups]
        grouped = tf.reshape(x, [shape[0], -1, *split])
        mean, variance = tf.nn.moments(grouped, [1, 2 if strided_channel_grouping else 3], keepdims=True)
        normal = tf.reshape((grouped - mean) * tf.math.rsqrt(variance + epsilon), shape)
        return parameter("beta", center, 0.0) + normal * parameter("gamma", scale, 1.0)

    with v1.variable_scope(scope, "GroupNorm", reuse=reuse):
        return tf.experimental.numpy.moveaxis(_fused(normalise, x), -1, channels_axis)


def layer_norm(inputs: Any, channels_axis: int = -1, *args: Any, **kwargs: Any) -> tf.Tensor:
    return group_norm(inputs, 1, channels_axis, *args, **kwargs)


def instance_norm(inputs: Any, channels_axis: int = -1, *args: Any, **kwargs: Any) -> tf.Tensor:
    return group_norm(inputs, int(inputs.shape[channels_axis]), channels_axis, *args, **kwargs)


def replication_index(name: str | None = None) -> tf.Tensor:
    return across_replicas(INDEX, tf.constant(0, name=name))


def print_tensor(input: Any, name: str = "") -> Any:
    return tf.print(f"{name}:", input)


def remap(x: Any, name: str | None = None) -> tf.Tensor:
    """On an IPU this moves a tensor between tiles."""
    return tf.identity(x, name)


def outlined_function(
    func: Callable[..., Any] | None = None,
    unique_sharding: bool = False,
    keep_input_layouts: bool | None = None,
    name: str | None = None,
) -> Any:
    """On an IPU this shares a function's code between its calls."""
    return (lambda function: function) if func is None else func


def _fused(function: Callable[[tf.Tensor], tf.Tensor], x: Any) -> tf.Tensor:
    """One operation on an IPU, so a half result is rounded once."""
    x = tf.convert_to_tensor(x)
    return tf.cast(function(tf.cast(x, tf.float32)), x.dtype)
