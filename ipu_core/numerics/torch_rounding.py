"""Rounding in torch operations, for any device, with the same bits as `ops/round_vectors.h`."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch

from ipu_core.formats import Format
from ipu_core.numerics.grids import INFINITY, grid_of
from ipu_core.numerics.keys import ODD_STEP, OTHER_STEP, fold


class Rounded(NamedTuple):
    """The rounded values, and masks in the order of `Tally.add_masks`."""

    values: torch.Tensor
    saturated: torch.Tensor
    flushed: torch.Tensor
    large: torch.Tensor
    nan: torch.Tensor


def random_bits(indices: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
    """Return the top 24 bits of the hash in `keys.py`, shaped [len(seeds), *indices.shape]."""
    words = [[_as_int32(seed | 1), _as_int32(seed >> 32)] for seed in seeds]
    streams = torch.tensor(words, dtype=torch.int32, device=indices.device)
    first_odd, first_other = streams.view(len(seeds), 2, *[1] * indices.dim()).unbind(1)
    indices = indices.to(torch.int32)
    odd = indices * _as_int32(ODD_STEP) + first_odd
    other = indices * _as_int32(OTHER_STEP) + first_other
    bits = (other ^ ((odd >> 16) & 0xFFFF)) * odd
    return (bits >> 8) & 0xFFFFFF


def random_bits_like(x: torch.Tensor, keys: Sequence[int], site: int) -> torch.Tensor:
    indices = torch.arange(x.numel() // len(keys), device=x.device)
    return random_bits(indices, [fold(key, site) for key in keys]).view(x.shape)


def round_to(x: torch.Tensor, format: Format, random: torch.Tensor | None) -> Rounded:
    """Round with 24 random bits for each element, or to nearest even without them."""
    grid, bits = grid_of(format), x.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF  # Comparing these as integers does not depend on the flush-denormal mode.
    nan = magnitude > INFINITY

    shift, dropped = grid.dropped_bits, (1 << grid.dropped_bits) - 1
    nudge = ((magnitude >> shift) & (dropped & 1)) + (dropped >> 1) if random is None else random >> (24 - shift)
    rounded = (magnitude.clamp(max=INFINITY) + nudge) & ~dropped

    if grid.least_normal > 1:
        # Counted in steps of the least value. Every operation here is exact.
        steps = magnitude.clamp(max=grid.least_normal).view(torch.float32) * (1 / format.least)
        if random is None:
            whole = steps.round()
        else:
            whole = steps.floor()
            whole += (((steps - whole) * 2.0**24).to(torch.int32) + random) >> 24
        rounded = torch.where(magnitude < grid.least_normal, (whole * format.least).view(torch.int32), rounded)

    sign = bits ^ magnitude if format.negative_zero else (bits ^ magnitude) * (rounded != 0)
    values = torch.where(nan, bits, rounded.clamp(max=grid.largest) | sign)
    return Rounded(
        values.view(torch.float32),
        saturated=(rounded > grid.largest) & ~nan,
        flushed=(rounded == 0) & (magnitude != 0),
        large=(rounded > grid.large) & ~nan,
        nan=nan,
    )


def _as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
