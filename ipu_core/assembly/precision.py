"""Applying the `precision` group to a PyTorch model, its options and its optimiser, from outside."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ipu_core import backend, numerics
from ipu_core.config.precision_checks import only_emulated
from ipu_core.config.schema import Component, Precision
from ipu_core.formats import FLOAT16, FLOAT32, OPERANDS, Emulation, Format, LayerFormats, format_for, layer_formats

from .layer_formats import Boundaries, check_patterns

FIRST_AUTOMATIC_SCALE = 256.0


def apply(model: nn.Module, precision: Precision, has_cast_inputs: bool, casts_layers: bool, marked: bool) -> None:
    """`has_cast_inputs` says that the task hands the model its inputs in the compute format.

    `casts_layers` is for a model whose inputs we do not know: its layers work in the compute format, and it answers
    in float32. `marked` gives each module a scope, even where all have the same formats.
    """
    if only_emulated(precision):
        backend.refuse_unless_emulating(only_emulated(precision))
    check_patterns(model, precision)
    cast_weights(model, precision)
    casts_layers = casts_layers and bool(precision.compute != "float32" or precision.layers)
    if casts_layers:
        _cast_layers(model, precision)
    if precision.layers or marked:
        Boundaries(model, precision, has_cast_inputs)
    if casts_layers:
        model.register_forward_hook(functools.partial(_cast_last, torch.float32))


def weight_formats(model: nn.Module, precision: Precision) -> dict[nn.Parameter, list[LayerFormats]]:
    """Those of each module that holds the parameter."""
    found: dict[nn.Parameter, list[LayerFormats]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            found.setdefault(parameter, []).append(layer_formats(precision, name))
    return found


def cast_weights(model: nn.Module, precision: Precision) -> None:
    """Parameters only: buffers, such as batch norm's running statistics, are totals and stay in float32.

    The host has no type for most formats, so it holds their values in float32. A tied weight takes the widest.
    """
    for parameter, owners in weight_formats(model, precision).items():
        format = max((each.weights for each in owners), key=lambda each: (each.bits, each.exponent_bits))
        is_half = all(each.narrow == format for each in owners)
        if format == FLOAT32 or (format == FLOAT16 and is_half):
            parameter.data = parameter.data.to(format.dtype(torch))
        else:
            has_values = not parameter.is_meta and not backend.is_absent(parameter)
            parameter.data = numerics.quantize(parameter, format) if has_values else parameter.data.float()
            backend.hold_in(parameter, format, torch.half if is_half else torch.float32)


def _cast_layers(model: nn.Module, precision: Precision) -> None:
    """Layers follow their input's dtype. An embedding has no such input, and follows its weights."""
    for name, module in model.named_modules():
        cast = functools.partial(_cast_last, layer_formats(precision, name).compute.dtype(torch))
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            module.register_forward_hook(cast)
        elif list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(cast)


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
    if only_emulated(precision):
        options.Precision._emulate(emulation(precision, training))


def emulation(precision: Precision, training: bool = True) -> Emulation:
    """Evaluation scales each tensor by its own values, so that a score depends on the weights alone."""
    products = precision.products
    return Emulation(
        layer_formats(precision),
        accumulators=_as_half(format_for(precision, "accumulators")),
        momentum=_as_half(format_for(precision, "momentum")),
        scaling=products.scaling,
        history=products.history if training else 0,
        stochastic=OPERANDS if products.stochastic == "all" else (products.stochastic,),
    )


def _as_half(format: Format) -> Format:
    return FLOAT16 if format == FLOAT32 else format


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
