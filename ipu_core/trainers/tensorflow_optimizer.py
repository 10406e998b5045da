"""The `optimizer` group in TensorFlow, by PopTorch's rules. Keras's own follow others, which change with it."""

from __future__ import annotations

import math
from typing import Any, Mapping

import tensorflow as tf

from ipu_core.assembly.precision import FIRST_AUTOMATIC_SCALE
from ipu_core.config import Config

_LARGE_GRADIENT, _LARGE_SHARE = 8188.0, 1e-7
_LARGEST_SCALE = 2.0**127
_MAX_WEIGHT_NORM = {True: 65500.0, False: 65535.0}  # LAMB's, by `decay_1d`.


class Optimizer(tf.compat.v1.train.Optimizer):
    """Of the version 1 kind, which the IPU's wrappers and pipelines take. `rate` is set as a program is traced.

    An update is computed in float32, and each half variable is rounded as it is stored.
    """

    def __init__(self, config: Config, trained: Mapping[str, tf.Variable], gradient_factor: float) -> None:
        super().__init__(use_locking=False, name="update")
        precision = config.precision
        self.rate: Any = None
        self._rule, self._settings = config.optimizer.target.rpartition(".")[2], config.optimizer.arguments
        self._trained = dict(trained)
        self._gradient_factor = gradient_factor
        self._accumulator_dtype = tf.as_dtype(precision.accumulators)
        self._is_automatic = precision.loss_scale == "auto"
        self._base_scale = FIRST_AUTOMATIC_SCALE if self._is_automatic else float(precision.loss_scale)

        slots = {"mean": precision.momentum, "square": "float32"}
        if self._rule == "sgd":
            slots = {"velocity": precision.momentum} if self._settings["momentum"] else {}
        initial = {"steps": tf.constant(0), "scale_factor": tf.constant(1.0)}
        for name, variable in trained.items():
            initial.update({f"{slot}/{name}": tf.zeros(variable.shape, dtype) for slot, dtype in slots.items()})
        self.state = {name: tf.Variable(value, trainable=False) for name, value in initial.items()}

    def loss_scale(self) -> tf.Tensor:
        return self._base_scale * self.state["scale_factor"]

    def accumulator_dtype(self, variable: tf.Variable) -> tf.DType:
        return tf.float32 if variable is self.state["scale_factor"] else self._accumulator_dtype

    def compute_gradients(self, loss: tf.Tensor, *unused: Any, **also_unused: Any) -> list[tuple[Any, tf.Variable]]:
        variables = list(self._trained.values())
        gradients = tf.gradients(loss, variables, self.loss_scale())
        pairs = [(tf.cast(each, self._accumulator_dtype), variable) for each, variable in zip(gradients, variables)]
        if self._is_automatic:
            # The count travels as a gradient, so that it is reduced over micro batches and replicas like one.
            large = [tf.reduce_sum(tf.cast(tf.abs(each) > _LARGE_GRADIENT, tf.float32)) for each in gradients]
            pairs.append((tf.add_n(large), self.state["scale_factor"]))
        return pairs

    # No annotations: the SDK's pipeline reads this signature with `inspect.getargspec`, which refuses them.
    def apply_gradients(self, grads_and_vars, *unused, **also_unused):  # type: ignore[no-untyped-def]
        reduced = [_wide(gradient) * self._gradient_factor for gradient, _ in grads_and_vars]
        factor = self.state["scale_factor"].read_value()
        gradients = {name: each / factor if self._is_automatic else each for name, each in zip(self._trained, reduced)}
        steps = self.state["steps"].assign_add(1)
        directions = self._sgd(gradients) if self._rule == "sgd" else self._adam(gradients, _wide(steps))
        for name, variable in self._trained.items():
            _store(variable, _wide(variable) - directions[name])
        if self._is_automatic:
            too_many = reduced[-1] > _LARGE_SHARE * sum(each.shape.num_elements() for each in self._trained.values())
            growth = tf.where(self._base_scale * factor <= _LARGEST_SCALE / 2, 2.0, 1.0)
            self.state["scale_factor"].assign(factor * tf.where(too_many, 0.5, growth))
        return tf.no_op()

    def _sgd(self, gradients: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The velocity is stored loss-scaled, and it is what gets clipped."""
        scale, momentum = self._base_scale, self._settings["momentum"]
        if momentum:
            for name, gradient in gradients.items():
                velocity = self.state[f"velocity/{name}"]
                gradients[name] = _store(velocity, momentum * _wide(velocity) + self._decayed(name, gradient, scale))
        clipped, rate = self._clip(gradients, scale), self.rate / scale
        return {name: rate * (each if momentum else self._decayed(name, each, scale)) for name, each in clipped.items()}

    def _adam(self, gradients: dict[str, tf.Tensor], steps: tf.Tensor) -> dict[str, tf.Tensor]:
        """Adam decays the gradient, and AdamW and LAMB the direction."""
        beta1, beta2 = map(float, self._settings["betas"])
        mean_bias, square_bias = (-tf.math.expm1(steps * _log(beta)) for beta in (beta1, beta2))
        deviation_factor, epsilon = mean_bias * tf.math.rsqrt(square_bias), mean_bias * self._settings["eps"]
        directions = {}
        for name, gradient in self._clip({name: each / self._base_scale for name, each in gradients.items()}).items():
            gradient = self._decayed(name, gradient) if self._rule == "adam" else gradient
            mean, square = self.state[f"mean/{name}"], self.state[f"square/{name}"]
            mean = _store(mean, beta1 * _wide(mean) + (1 - beta1) * gradient)
            square = _store(square, beta2 * square + (1 - beta2) * tf.square(gradient))
            direction = mean / (tf.sqrt(square) * deviation_factor + epsilon)
            direction = direction if self._rule == "adam" else self._decayed(name, direction)
            trusted = self._rule == "lamb" and not self._is_spared(name)
            directions[name] = (self.rate * self._trust(name, direction) if trusted else self.rate) * direction
        return directions

    def _trust(self, name: str, direction: tf.Tensor) -> tf.Tensor:
        weights = tf.minimum(tf.norm(_wide(self._trained[name])), _MAX_WEIGHT_NORM[self._settings["decay_1d"]])
        ratio = tf.math.divide_no_nan(weights, tf.norm(direction))
        return tf.where(ratio > 0, ratio, 1.0)

    def _is_spared(self, name: str) -> bool:
        return not self._settings["decay_1d"] and len(self._trained[name].shape) <= 1

    def _decayed(self, name: str, value: tf.Tensor, scale: float = 1.0) -> tf.Tensor:
        decay = 0 if self._is_spared(name) else self._settings["weight_decay"]
        return value + decay * scale * _wide(self._trained[name]) if decay else value

    def _clip(self, values: dict[str, tf.Tensor], scale: float = 1.0) -> dict[str, tf.Tensor]:
        if self._settings.get("max_grad_norm") is None:
            return values
        limit = float(self._settings["max_grad_norm"] * scale)
        factor = limit / tf.maximum(tf.linalg.global_norm(list(values.values())), limit)
        return {name: each * factor for name, each in values.items()}


def _log(beta: float) -> float:
    """On the host, since 1 - beta ** steps loses half its digits in float32."""
    return math.log(beta) if beta else -1e3


def _wide(x: Any) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def _store(variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    """Returns the value as the device would read it back."""
    stored = tf.cast(value, variable.dtype)
    variable.assign(stored, read_value=False)
    return _wide(stored)
