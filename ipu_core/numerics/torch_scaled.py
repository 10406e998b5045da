"""Rounding under a scale in torch operations, for any device, with the bits and counts of `ops/scaled_kernel.h`."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_core.formats import FORMATS, Format
from ipu_core.numerics import torch_rounding
from ipu_core.numerics.grids import INFINITY, bits_of
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.tally import Tally

FOLLOW_THE_TENSOR = ("power_of_two", "exact", "nvfp4")


def round_scaled(
    x: Tensor,
    format: Format,
    rule: str,
    keys: Keys | None,
    site: int,
    tally: Tally | None,
    slices: int,
    amax: float | None,
) -> Tensor:
    """A rounded copy, with blocks along the last axis. `rule` is one of those in `scaled.py`, or "none"."""
    rows, scale = (x, None) if rule == "none" else in_units(x, format, rule, slices, amax)
    if scale is not None:
        rows = rows.masked_fill(rows.isnan(), math.inf)  # A NaN is left to its scale.
    random = None if keys is None else torch_rounding.random_bits_like(rows, keys.values, site)
    rounded = torch_rounding.round_to(rows, format, random)
    if tally is not None:
        tally.add_masks(*rounded[1:])
    return rounded.values if scale is None else (rounded.values * scale).reshape(x.shape)


def in_units(x: Tensor, format: Format, rule: str, slices: int, amax: float | None) -> tuple[Tensor, Tensor]:
    """As [slices, rows, length]: the values over their scales, and the scales."""
    rows = x.detach().reshape(slices, -1, x.shape[-1] if format.block and x.dim() else 1)
    length = rows.shape[-1]
    magnitudes = rows.view(torch.int32) & 0x7FFFFFFF
    tensor = magnitudes.amax((1, 2), keepdim=True)
    if amax is not None or rule not in FOLLOW_THE_TENSOR:
        tensor.fill_(bits_of(amax or 0.0))
    highest = tensor
    if format.block:
        highest = F.pad(magnitudes, (0, -length % format.block)).unflatten(-1, (-1, format.block)).amax(-1)
    inverse, scale = _scales(format, rule, highest, tensor)
    scale = scale.masked_fill(torch.maximum(highest, tensor) > INFINITY, math.nan)
    if format.block:
        inverse, scale = (each.repeat_interleave(format.block, -1)[..., :length] for each in (inverse, scale))
    return rows * inverse, scale


def _scales(format: Format, rule: str, highest: Tensor, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The inverses and the scales, from the bit patterns of magnitudes."""
    amax = tensor.clamp(bits_of(2.0**-90), bits_of(2.0**126)).view(torch.float32)
    number = amax.new_tensor  # A GPU would divide by a Python number through its reciprocal.
    largest, finite = bits_of(format.largest), highest.clamp(max=INFINITY)
    if rule == "nvfp4":
        outer = amax / number(448.0 * 6)
        wanted = (finite.view(torch.float32) / number(6.0) / outer).clamp(2.0**-6, 448.0)
        inner = torch_rounding.round_to(wanted, FORMATS["float8_e4m3fn"], None).values
        return number(1.0) / outer / inner, outer * inner
    if rule == "exact":
        inverse = number(format.largest) / amax
        return inverse, number(1.0) / inverse
    exponent = (finite >> 23) - (largest >> 23) if rule == "floor" else (finite - largest + 0x7FFFFF) >> 23
    exponent = exponent.clamp(-32, 31) if rule == "power_of_two" else exponent.clamp(-127, 254 - (largest >> 23))
    exponent = exponent.masked_fill(highest == 0, 0)
    return ((127 - exponent) << 23).view(torch.float32), ((127 + exponent) << 23).clamp(min=1 << 22).view(torch.float32)
