"""Adam's update in one pass over memory, where torch's operations take nine."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .library import Library
from .tensors import addresses, threads_for


def adam_step(
    library: Library,
    buffers: Sequence[Tensor],
    rate: float,
    betas: Sequence[float],
    eps: float,
    step: int,
    decay: float,
    decoupled: bool,
    gradient_scale: float = 1.0,
) -> None:
    """`buffers` are the flat float32 weights, gradient, mean and mean square. The gradient ends as zeros."""
    beta1, beta2 = betas
    mean_bias, square_bias = 1 - beta1**step, 1 - beta2**step
    moments = (1 - beta1, beta2, 1 - beta2, mean_bias / square_bias**0.5, mean_bias * eps)
    decays = (0.0, decay) if decoupled else (decay, 0.0)
    count = buffers[0].numel()
    library.ipu_adam(*addresses(buffers), count, gradient_scale, rate, *moments, *decays, threads_for(count))
