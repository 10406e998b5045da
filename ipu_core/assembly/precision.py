"""Applying the `precision` group to a PyTorch model, its options and its optimiser, from outside."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ipu_core.config.schema import Component, Precision
from ipu_core.formats import FLOAT32, format_for

FIRST_AUTOMATIC_SCALE = 256.0


def cast_weights(model: nn.Module, precision: Precision) -> None:
    """Parameters only: buffers, such as batch norm's running statistics, are totals and stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(format_for(precision, "weights").dtype(torch))


def cast_activations(model: nn.Module, precision: Precision) -> None:
    """For a model whose inputs we do not know: its layers work in the compute type, and it answers in float32.

    Layers follow their input's dtype. An embedding has no such input, and follows its weights.
    """
    dtype = format_for(precision, "compute").dtype(torch)
    if dtype == torch.float32:
        return
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            module.register_forward_hook(functools.partial(_cast_last, dtype))
        elif list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(functools.partial(_cast_last, dtype))
    model.register_forward_hook(functools.partial(_cast_last, torch.float32))


def _cast_last(dtype: torch.dtype, *hook_arguments: Any) -> Any:
    """A hook's last argument is what it may replace: the inputs before a module, and the output after it."""
    value = hook_arguments[-1]
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) is dict:
        return {name: _cast_last(dtype, child) for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast_last(dtype, child) for child in value)
    return value


def set_options(options: Any, precision: Precision, training: bool) -> None:
    options.Precision.setPartialsType(getattr(torch, precision.partials))
    options.Precision.enableFloatingPointExceptions(precision.exceptions)
    # Evaluation rounds to nearest, so that the same weights always get the same score.
    options.Precision.enableStochasticRounding(training and precision.stochastic_rounding)
    options.Training.setAutomaticLossScaling(training and precision.loss_scale == "auto")


def optimizer_settings(precision: Precision, optimizer: Component) -> dict[str, Any]:
    """Only what differs from PopTorch's defaults, which keep all optimiser state in float32.

    Adam's and LAMB's second moment always stays there: in float16 the square of a gradient under 2e-4 is 0,
    and the update would divide by it.
    """
    settings: dict[str, Any] = {}
    if precision.loss_scale != 1:
        automatic = precision.loss_scale == "auto"
        settings["loss_scaling"] = FIRST_AUTOMATIC_SCALE if automatic else float(precision.loss_scale)
    momentum = "velocity" if "momentum" in optimizer.arguments else "first_order_momentum"
    for role, name in (("accumulators", "accum_type"), ("momentum", f"{momentum}_accum_type")):
        if format_for(precision, role) != FLOAT32:
            settings[name] = format_for(precision, role).dtype(torch)
    return settings
