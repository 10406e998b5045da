"""The IPU's weight-update rules, over flat buffers that hold many parameters each."""

from __future__ import annotations

import abc
import math
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from ipu_core.numerics.layers import Library, adam_step

Hyperparameters = Mapping[str, Any]


class Bucket:
    """Parameters of one group laid end to end, with their gradient and optimiser state alike."""

    def __init__(
        self,
        weights: Tensor,
        sizes: list[int],
        gradient: Tensor,
        states: dict[str, Tensor],
        round: Callable[[str, Tensor], None] = lambda name, buffer: None,
    ) -> None:
        self.weights = weights
        self.sizes = sizes
        self.gradient = gradient
        self.states = states
        self.round = round  # Rounds the buffer of that name, if it is narrower than float32.
        self.kernels: Library | None = None  # Where Adam can be one pass, with no moment to round on the way.
        # That pass multiplies the gradient by this as it reads it, and leaves zeros.
        self.pending_scale = 1.0
        self.is_cleared = False

    def divide_gradient(self, divisor: float) -> Tensor:
        """Only a power of two is left pending, since its reciprocal gives the same bits."""
        if self.kernels and math.frexp(divisor)[0] == 0.5:
            self.pending_scale /= divisor
        elif divisor != 1:
            self.gradient.div_(divisor)
        return self.gradient

    def state(self, name: str, initial: float = 0.0) -> Tensor:
        if name not in self.states:
            self.states[name] = torch.full_like(self.weights, initial)
        return self.states[name]

    def stored(self, name: str) -> Tensor:
        """A state that has just changed, as the device would read it back."""
        self.round(name, self.states[name])
        return self.states[name]


class Rule(abc.ABC):
    """An update comes in two halves, since clipping needs the norm over every bucket in between."""

    def allocate(self, bucket: Bucket, settings: Hyperparameters) -> None:  # noqa: B027
        """Make the state that can be shown before the first update. Any other is made as it is first used."""

    def prepare(self, bucket: Bucket, settings: Hyperparameters) -> Tensor:
        """Turn the loss-scaled gradient into the value that `max_grad_norm` clips."""
        return bucket.divide_gradient(settings["loss_scaling"])

    @abc.abstractmethod
    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        """Update the weights. `gradient` is what `prepare` gave, and may be overwritten."""


def _add_decay(gradient: Tensor, bucket: Bucket, decay: float) -> Tensor:
    return gradient.add_(bucket.weights, alpha=decay) if decay else gradient


class SGD(Rule):
    """Unlike torch's, dampening acts on the first step too, and the velocity is stored loss-scaled."""

    def allocate(self, bucket: Bucket, settings: Hyperparameters) -> None:
        if settings["has_velocity"]:
            bucket.state("Accl")

    def prepare(self, bucket: Bucket, settings: Hyperparameters) -> Tensor:
        if not settings["has_velocity"]:
            return bucket.gradient
        gradient = _add_decay(bucket.gradient, bucket, settings["weight_decay"] * settings["loss_scaling"])
        bucket.state("Accl").mul_(settings["momentum"]).add_(gradient, alpha=1 - settings["dampening"])
        velocity = bucket.stored("Accl")
        if settings["nesterov"]:
            return gradient.add_(velocity, alpha=settings["momentum"])
        return gradient.copy_(velocity)

    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        rate = settings["lr"] / settings["loss_scaling"]
        if not settings["has_velocity"]:
            _add_decay(gradient, bucket, settings["weight_decay"] * settings["loss_scaling"])
            rate *= 1 - settings["dampening"]
        bucket.weights.sub_(gradient, alpha=rate)


class CombinedSGD(Rule):
    """One tensor is accumulator and velocity. It is decayed after an update, in readiness for the next."""

    def prepare(self, bucket: Bucket, settings: Hyperparameters) -> Tensor:
        if "Accl" not in bucket.states:
            self._decay(bucket, settings)
        gradient = bucket.gradient.mul_(settings["velocity_scaling"] / settings["loss_scaling"])
        bucket.state("Accl").add_(gradient, alpha=1 - settings["dampening"])
        velocity = bucket.stored("Accl")
        if settings["nesterov"]:
            _add_decay(gradient, bucket, settings["weight_decay"] * settings["velocity_scaling"])
            return gradient.add_(velocity, alpha=settings["momentum"])
        return gradient.copy_(velocity)

    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        bucket.weights.sub_(gradient, alpha=settings["lr"] / settings["velocity_scaling"])
        self._decay(bucket, settings)

    @staticmethod
    def _decay(bucket: Bucket, settings: Hyperparameters) -> None:
        decay = (1 - settings["dampening"]) * settings["weight_decay"] * settings["velocity_scaling"]
        _add_decay(bucket.state("Accl").mul_(settings["momentum"]), bucket, decay)
        bucket.round("decayed Accl", bucket.state("Accl"))


def _adam_direction(bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int, correct: bool) -> Tensor:
    beta1, beta2 = settings["betas"]
    bucket.state("Accl1").lerp_(gradient, 1 - beta1)
    bucket.state("Accl2").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    mean, square = bucket.stored("Accl1"), bucket.stored("Accl2")
    mean_bias, square_bias = (1 - beta1**step, 1 - beta2**step) if correct else (1.0, 1.0)
    denominator = torch.sqrt(square, out=gradient).mul_(mean_bias / square_bias**0.5)
    return torch.div(mean, denominator.add_(mean_bias * settings["eps"]), out=gradient)


class _TwoMoments(Rule):
    def allocate(self, bucket: Bucket, settings: Hyperparameters) -> None:
        bucket.state("Accl1")
        bucket.state("Accl2")


class Adam(_TwoMoments):
    """The IPU corrects the bias whatever `bias_correction` says."""

    _decoupled = False

    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        rate, decay, decoupled = settings["lr"], settings["weight_decay"], self._decoupled
        if bucket.kernels:
            buffers = (bucket.weights, gradient, bucket.state("Accl1"), bucket.state("Accl2"))
            betas, eps = settings["betas"], settings["eps"]
            adam_step(bucket.kernels, buffers, rate, betas, eps, step, decay, decoupled, bucket.pending_scale)
            bucket.is_cleared = True
            return
        _add_decay(gradient, bucket, 0 if decoupled else decay)
        direction = _adam_direction(bucket, gradient, settings, step, True)
        bucket.weights.sub_(_add_decay(direction, bucket, decay if decoupled else 0), alpha=rate)


class AdamW(Adam):
    _decoupled = True


class LAMB(_TwoMoments):
    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        direction = _adam_direction(bucket, gradient, settings, step, settings["bias_correction"])
        _add_decay(direction, bucket, settings["weight_decay"])
        if settings["max_weight_norm"]:
            directions = direction.split(bucket.sizes)
            weight_norms = _norms(bucket.weights.split(bucket.sizes)).clamp_(max=settings["max_weight_norm"])
            direction_norms = _norms(directions)
            trust = torch.where(weight_norms * direction_norms == 0, 1.0, weight_norms / direction_norms)
            for each, ratio in zip(directions, trust):
                each.mul_(ratio)
        bucket.weights.sub_(direction, alpha=settings["lr"])


def _norms(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class RMSprop(Rule):
    def allocate(self, bucket: Bucket, settings: Hyperparameters) -> None:
        bucket.state("Accl1", float(settings["use_tf_variant"]))

    def apply(self, bucket: Bucket, gradient: Tensor, settings: Hyperparameters, step: int) -> None:
        tensorflow, alpha, eps = settings["use_tf_variant"], settings["alpha"], settings["eps"]
        _add_decay(gradient, bucket, settings["weight_decay"])
        square = bucket.state("Accl1", initial=1.0 if tensorflow else 0.0)
        square.mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
        square = bucket.stored("Accl1")
        if settings["centered"]:
            bucket.state("Accl2").lerp_(gradient, 1 - alpha)
            mean = bucket.stored("Accl2")
            square = square.addcmul(mean, mean, value=-1)
        direction = gradient.div_((square + eps).sqrt_() if tensorflow else square.sqrt().add_(eps))
        inner_rate, outer_rate = (settings["lr"], 1.0) if tensorflow else (1.0, settings["lr"])
        if settings["has_velocity"]:
            bucket.state("Accl3").mul_(settings["momentum"]).add_(direction, alpha=inner_rate)
            bucket.weights.sub_(bucket.stored("Accl3"), alpha=outer_rate)
        else:
            bucket.weights.sub_(direction, alpha=settings["lr"])
