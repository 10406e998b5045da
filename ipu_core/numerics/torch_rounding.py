"""Rounding in torch operations, for any device, with the same bits as `ops/round_vectors.h`."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch

from ipu_core.numerics.keys import ODD_STEP, OTHER_STEP, fold

# Bit patterns of float32 magnitudes. Comparing them as integers does not depend on the flush-denormal mode.
_LEAST_NORMAL_HALF = 0x38800000  # 2**-14
_LARGE_HALF = 0x45FFE000  # 8188
_LARGEST_HALF = 0x477FE000  # 65504
_INFINITY = 0x7F800000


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


def round_half(x: torch.Tensor, random: torch.Tensor | None) -> Rounded:
    """Round with 24 random bits for each element, or to nearest even without them."""
    bits = x.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    nan = magnitude > _INFINITY

    nudge = ((magnitude >> 13) & 1) + 0xFFF if random is None else random >> 11
    normal = (magnitude.clamp(max=_INFINITY) + nudge) & ~0x1FFF

    # Counted in steps of the least half, 2**-24. Every operation here is exact.
    steps = magnitude.clamp(max=_LEAST_NORMAL_HALF).view(torch.float32) * 2.0**24
    if random is None:
        whole = steps.round()
    else:
        whole = steps.floor()
        whole += (((steps - whole) * 2.0**24).to(torch.int32) + random) >> 24
    subnormal = (whole * 2.0**-24).view(torch.int32)

    rounded = torch.where(magnitude < _LEAST_NORMAL_HALF, subnormal, normal)
    values = torch.where(nan, bits, rounded.clamp(max=_LARGEST_HALF) | (bits ^ magnitude))
    return Rounded(
        values.view(torch.float32),
        saturated=(rounded > _LARGEST_HALF) & ~nan,
        flushed=(rounded == 0) & (magnitude != 0),
        large=(rounded > _LARGE_HALF) & ~nan,
        nan=nan,
    )


def _as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
