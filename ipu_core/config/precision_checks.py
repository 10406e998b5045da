"""Settings of the `precision` group that are each valid, but cannot work together."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator

from ipu_core.formats import FLOAT16, FLOAT32, OPERANDS, beyond_poptorch, format_named, layer_formats, layer_patterns

from .schema import TENSORFLOW, Config, Precision

_ROLES = ("compute", "weights", "accumulators", "momentum")


def settled(config: Config) -> Config:
    """With a format in place of `auto`, and each format under its usual name."""
    precision, ipu = config.precision, config.ipu
    names = {role: getattr(precision, role) for role in _ROLES}
    if precision.accumulators == "auto":
        names["accumulators"] = precision.weights if ipu.gradient_accumulation * ipu.replicas > 1 else "float32"
    usual: dict[str, Any] = {role: format_named(name).name for role, name in names.items()}
    layers = layer_patterns(precision.layers) or None
    return dataclasses.replace(config, precision=dataclasses.replace(precision, **usual, layers=layers))


def only_emulated(precision: Precision) -> str:
    """Why PopTorch cannot run this precision, or nothing if it can."""
    settings = beyond_poptorch(precision)
    named = f"{settings[0]} and {len(settings) - 1} more are" if settings[1:] else f"{''.join(settings)} is"
    return f"PopTorch has only float32 and float16, so {named} emulation only" if settings else ""


def precision_problems(config: Config) -> Iterator[str]:
    precision = config.precision
    refused = beyond_poptorch(precision) + (["precision.layers"] if precision.layers else [])
    if config.trainer.target == TENSORFLOW and refused:
        yield f"trainer=tensorflow cannot honour {', '.join(refused)}. Change that, or use trainer=poptorch."
    elif only_emulated(precision) and (config.device == "ipu" or config.ipu.strict):
        setting = "device=ipu" if config.device == "ipu" else "ipu.strict=true"
        yield f"{only_emulated(precision)}, and {setting} refuses it."
    yield from _arithmetic_problems(precision)
    yield from _product_problems(precision)
    if precision.accumulators != "float32" and config.ipu.gradient_accumulation * config.ipu.replicas == 1:
        yield (
            f"precision.accumulators={precision.accumulators} has nothing to sum, since each step is one micro batch. "
            "Use precision.accumulators=float32, or raise ipu.gradient_accumulation or ipu.replicas."
        )
    if precision.momentum != "float32" and config.optimizer.arguments.get("momentum") == 0:
        yield (
            f"precision.momentum={precision.momentum} has nothing to store, since optimizer.momentum=0. Use "
            "precision.momentum=float32."
        )


def _arithmetic_problems(precision: Precision) -> Iterator[str]:
    layers = [format_named(name) for name in layer_patterns(precision.layers).values()]
    narrow = {each for each in (format_named(precision.compute), *layers) if not each.block} - {FLOAT32}
    needs_half = {"partials=half": precision.partials == "half", "loss_scale=auto": precision.loss_scale == "auto"}
    if not narrow and not beyond_poptorch(precision):
        needs_half.update({f"{role}=float16": getattr(precision, role) == "float16" for role in _ROLES[1:]})
        needs_half["stochastic_rounding=true"] = precision.stochastic_rounding
    elif narrow and all(each.exponent_bits < 8 for each in narrow):
        needs_half["loss_scale=auto"] = False  # With float32's range, the scale would grow until float32 overflowed.
    if FLOAT16 in narrow:
        needs_half["partials=half"] = False
    for setting in (setting for setting, used in needs_half.items() if used):
        yield f"precision.{setting} needs float16 arithmetic. Use precision=mixed, fp16 or fp16_sr."
    if precision.partials == "half" and (any(layer_formats(precision).products) or any(each.block for each in layers)):
        yield "precision.partials=half is modelled only for float16 operands. Use precision.partials=float."


def _product_problems(precision: Precision) -> Iterator[str]:
    products, formats = precision.products, layer_formats(precision).products
    if products.scaling != "none" and not any(each and each.takes_tensor_scale for each in formats):
        yield (
            f"precision.products.scaling={products.scaling} needs a scalar format of 8 bits or fewer in "
            f"precision.products.{', .'.join(OPERANDS)}. Use precision.products.scaling=none."
        )
    if products.history and products.scaling == "none":
        yield f"precision.products.history={products.history} needs a precision.products.scaling, as precision=fp8 has."
    has_blocks = any(format_named(name).block for name in layer_patterns(precision.layers).values())
    if products.stochastic != "all" and not (precision.stochastic_rounding and (formats.gradients or has_blocks)):
        yield (
            f"precision.products.stochastic={products.stochastic} needs precision.stochastic_rounding=true, and a "
            "format in precision.products.gradients."
        )
