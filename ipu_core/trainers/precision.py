"""Applying the `precision` group to a PyTorch model, its options and its optimiser, from outside."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ipu_core.config import Config
from ipu_core.config.schema import Precision

_FIRST_AUTOMATIC_SCALE = 256.0


def cast_weights(model: nn.Module, precision: Precision) -> None:
    """Parameters only: buffers, such as batch norm's running statistics, are totals and stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, precision.weights))


def set_options(options: Any, precision: Precision, training: bool) -> None:
    options.Precision.setPartialsType(getattr(torch, precision.partials))
    options.Precision.enableFloatingPointExceptions(precision.exceptions)
    # Evaluation rounds to nearest, so that the same weights always get the same score.
    options.Precision.enableStochasticRounding(training and precision.stochastic_rounding)
    options.Training.setAutomaticLossScaling(training and precision.loss_scale == "auto")


def optimizer_settings(config: Config) -> dict[str, Any]:
    """Only what differs from PopTorch's defaults, which keep all optimiser state in float32.

    Adam's and LAMB's second moment always stays there: in float16 the square of a gradient under 2e-4 is 0,
    and the update would divide by it.
    """
    precision = config.precision
    settings: dict[str, Any] = {}
    if precision.loss_scale != 1:
        automatic = precision.loss_scale == "auto"
        settings["loss_scaling"] = _FIRST_AUTOMATIC_SCALE if automatic else float(precision.loss_scale)
    if precision.accumulators == "float16":
        settings["accum_type"] = torch.float16
    if precision.momentum == "float16":
        is_sgd = "momentum" in config.optimizer.arguments
        settings["velocity_accum_type" if is_sgd else "first_order_momentum_accum_type"] = torch.float16
    return settings
