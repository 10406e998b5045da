"""Applying the `precision` group to a PyTorch model, its options and its optimiser, from outside."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipu_core import backend
from ipu_core.config import Config
from ipu_core.config.schema import Precision

FIRST_AUTOMATIC_SCALE = 256.0


def cast_weights(model: nn.Module, precision: Precision) -> None:
    """Parameters only: buffers, such as batch norm's running statistics, are totals and stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, precision.weights))


class WeightsFollowInputs(TorchFunctionMode):
    """Cast each layer's weights to its input's dtype as it is called. The SDK refuses a `Linear` with both."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = backend.with_matching_dtypes(func, args, kwargs or {})
        return func(*args, **kwargs)


def cast_activations(model: nn.Module, precision: Precision) -> None:
    """For a model whose inputs we do not know: its layers work in the compute type, and it answers in float32.

    Layers follow their input's dtype. An embedding has no such input, and follows its weights.
    """
    dtype = getattr(torch, precision.compute)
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


def optimizer_settings(config: Config) -> dict[str, Any]:
    """Only what differs from PopTorch's defaults, which keep all optimiser state in float32.

    Adam's and LAMB's second moment always stays there: in float16 the square of a gradient under 2e-4 is 0,
    and the update would divide by it.
    """
    precision = config.precision
    settings: dict[str, Any] = {}
    if precision.loss_scale != 1:
        automatic = precision.loss_scale == "auto"
        settings["loss_scaling"] = FIRST_AUTOMATIC_SCALE if automatic else float(precision.loss_scale)
    if precision.accumulators == "float16":
        settings["accum_type"] = torch.float16
    if precision.momentum == "float16":
        is_sgd = "momentum" in config.optimizer.arguments
        settings["velocity_accum_type" if is_sgd else "first_order_momentum_accum_type"] = torch.float16
    return settings
