"""Layers that know their weights by PyTorch's names. A layer's own name is its place in the PyTorch model."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

keras = tf.keras

_NORM_MOMENTUM = 0.1
# How to transpose a kernel of each rank to PyTorch's order.
_TORCH_ORDER = {2: (1, 0), 4: (3, 2, 0, 1)}


class Part(tf.keras.layers.Layer):
    """Makes its weights in its constructor, and pairs their PyTorch names with their attributes in `own`."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype=keras.mixed_precision.global_policy().variable_dtype, autocast=False)
        self.built = True

    def weight(self, name: str, shape: Sequence[int], initializer: Any, dtype: str | None = None) -> Any:
        """One with a dtype of its own is not trained."""
        return self.add_weight(name=name, shape=shape, initializer=initializer, dtype=dtype, trainable=dtype is None)


class Chain(Part):
    def __init__(self, name: str, *steps: Callable[..., tf.Tensor]) -> None:
        super().__init__(name)
        self.steps = list(steps)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        for step in self.steps:
            x = step(x, training=training) if isinstance(step, Part) else step(x)
        return x


class Staged(tf.keras.Model):
    """`parts` are the stem, the layers that `ipu.layers_per_ipu` counts, and the head."""

    def __init__(self, name: str, stem: Part, layers: Sequence[Part], head: Part) -> None:
        super().__init__(name=name)
        self.parts = [stem, *layers, head]
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        for part in self.parts:
            x = part(x, training=training)
        return x

    def named_variables(self) -> dict[str, tf.Variable]:
        return {name: variable for name, variable, _ in self._named()}

    def torch_weights(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(variable.numpy()).transpose(order) for name, variable, order in self._named()}

    def set_torch_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, variable, order in self._named():
            value = weights[name].transpose([order.index(axis) for axis in range(len(order))])
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))

    def _named(self) -> Iterator[tuple[str, tf.Variable, Sequence[int]]]:
        for layer in self._flatten_layers():
            is_product = isinstance(layer, (keras.layers.Conv2D, keras.layers.Dense))
            own = {"weight": layer.kernel, "bias": layer.bias} if is_product else {}
            own.update((name, getattr(layer, attribute)) for name, attribute in getattr(layer, "own", ()))
            for name, weight in own.items():
                variable = weight if isinstance(weight, tf.Variable) else weight.value
                rank = len(variable.shape)
                order = _TORCH_ORDER[rank] if is_product and name == "weight" else tuple(range(rank))
                yield f"{layer.name}.{name}", variable, order


def conv(name: str, inputs: int, outputs: int, kernel: int, stride: int = 1, padding: str = "valid") -> Any:
    layer = keras.layers.Conv2D(outputs, kernel, stride, padding, name=name)
    layer.build((None, None, None, inputs))
    return layer


def dense(name: str, inputs: int, outputs: int) -> Any:
    layer = keras.layers.Dense(outputs, name=name)
    layer.build((None, inputs))
    return layer


def in_float32(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """So that a function of several operations is rounded once, as PyTorch's single one is."""
    return lambda x: tf.cast(function(tf.cast(x, tf.float32)), x.dtype)


class _Norm(Part):
    own: tuple[tuple[str, str], ...] = (("weight", "gamma"), ("bias", "beta"))

    def __init__(self, name: str, width: int, epsilon: float) -> None:
        super().__init__(name)
        self.epsilon = epsilon
        self.gamma = self.weight("gamma", (width,), "ones")
        self.beta = self.weight("beta", (width,), "zeros")

    def scale_and_offset(self, x: tf.Tensor) -> list[tf.Tensor]:
        return [tf.cast(tf.cast(each, x.dtype), tf.float32) for each in (self.gamma, self.beta)]


class LayerNorm(_Norm):
    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        scale, offset = self.scale_and_offset(x)
        wide = tf.cast(x, tf.float32)
        centred = wide - tf.reduce_mean(wide, axis=-1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), axis=-1, keepdims=True)
        return tf.cast(centred * tf.math.rsqrt(variance + self.epsilon) * scale + offset, x.dtype)


class BatchNorm(_Norm):
    """One fused operation, which Keras 3 no longer uses, with PyTorch's unbiased running variance."""

    own = (*_Norm.own, ("running_mean", "mean"), ("running_var", "variance"), ("num_batches_tracked", "batches"))

    def __init__(self, name: str, width: int, epsilon: float) -> None:
        super().__init__(name, width, epsilon)
        self.mean = self.weight("mean", (width,), "zeros", "float32")
        self.variance = self.weight("variance", (width,), "ones", "float32")
        self.batches = self.weight("batches", (), "zeros", "int32")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        running = (None, None) if training else (tf.convert_to_tensor(self.mean), tf.convert_to_tensor(self.variance))
        y, *statistics = tf.compat.v1.nn.fused_batch_norm(
            x, *self.scale_and_offset(x), *running, epsilon=self.epsilon, is_training=bool(training)
        )
        if training:
            for total, value in zip((self.mean, self.variance), statistics):
                total.assign_add(_NORM_MOMENTUM * (value - total))
            self.batches.assign_add(1)
        return y


class Dropout(Part):
    """It draws from the IPU's own stream. Keras 3's keeps a seed that all replicas would share."""

    def __init__(self, name: str, rate: float) -> None:
        super().__init__(name)
        self.rate = rate

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return in_float32(lambda wide: tf.nn.dropout(wide, self.rate))(x) if training and self.rate else x
