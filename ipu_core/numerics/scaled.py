"""Rounding into a new tensor: `quantize`, and formats with a scale for each block or for the whole tensor.

Values are multiplied by a scale's inverse, rounded, and multiplied by the scale. With amax the largest magnitude:

| Rule | Of | Scale |
|---|---|---|
| `floor` | a block | 2**(floor(log2 amax) - floor(log2 largest)), from 2**-127 up. It can clip amax |
| `rceil` | a block | 2**ceil(log2(amax / largest)), from 2**-127 up |
| `nvfp4` | a block | t * e4m3(amax / 6 / t), where t is the tensor's amax / (448 * 6), and e4m3 is at least 2**-6 |
| `power_of_two` | a tensor | 2**ceil(log2(amax / largest)), from 2**-32 to 2**31 |
| `exact` | a tensor | amax / largest |

A NaN spoils all the values that share its scale. An infinity counts as a very large value, and saturates.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from ipu_core.formats import Format, format_named
from ipu_core.numerics import torch_scaled
from ipu_core.numerics.grids import bits_of, grid_of
from ipu_core.numerics.keys import Keys, fold
from ipu_core.numerics.native import kernels
from ipu_core.numerics.rounding import THREADED_ELEMENTS, raise_no_data, round_into
from ipu_core.numerics.tally import Tally
from ipu_core.numerics.triton_choice import triton_rounder

_RULES = {name: number for number, name in enumerate(("power_of_two", "exact", "floor", "rceil", "nvfp4"))}


def quantize(tensor: Tensor, format: str | Format, stochastic: bool = False, seed: int = 0) -> Tensor:
    """A new float32 tensor with the nearest values of `format`, ties to even. It has no gradient.

    `format` is one of ml_dtypes' names, such as "float8_e4m3fn", an IEEE-style "eXmY", or a block format, such as
    "mxfp4", whose blocks run along the last axis. Overflow saturates. `stochastic` rounds to either neighbour so
    that the mean is exact, with random bits that depend only on `seed` and the element's index. A float64 tensor is
    rounded to float32 first.
    """
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise TypeError(f"quantize takes a torch.Tensor of real numbers, not {getattr(tensor, 'dtype', type(tensor))}.")
    chosen = format if isinstance(format, Format) else format_named(format)
    keys = Keys([fold(operator.index(seed))]) if stochastic else None
    return round_scaled(tensor.detach().resolve_neg().float(), chosen, keys=keys)


def round_scaled(
    x: Tensor,
    format: Format,
    axis: int = -1,
    scaling: str = "none",
    keys: Keys | None = None,
    site: int = 0,
    tally: Tally | None = None,
    slices: int = 1,
    amax: float | None = None,
) -> Tensor:
    """A rounded copy of `x`. Blocks run along `axis`, and the last of each row may be short.

    `scaling` is the rule for a scalar format. It follows `amax` if that is given, which must be NaN if any value
    is. With several `slices`, each index of the first dimension is a tensor of its own, and has its own key. Random
    bits are those of `round_`, with `axis` moved to the end.
    """
    rule = format.scale_rule or scaling
    if keys is not None and keys.count != slices:
        raise ValueError(f"{slices} slices need as many keys, not {keys.count}.")
    if slices > 1 and (x.dim() < 1 + bool(format.block) or len(x) != slices):
        raise ValueError(f"A tensor of shape {list(x.shape)} does not have {slices} slices.")
    if x.dtype is not torch.float32:
        raise TypeError(f"Rounding takes values held in float32, not a {x.dtype} tensor.")
    if not x.numel():
        return x.clone()
    if rule == "none":
        result = torch.empty_like(x)
        return round_into(x if x.stride() == result.stride() else result.copy_(x), result, format, keys, site, tally)
    if not (format.block or format.takes_tensor_scale):
        raise ValueError(f"Only a format of 8 bits or fewer takes a scale, and {format.name} has {format.bits}.")
    if not format.block and rule not in ("power_of_two", "exact"):
        raise ValueError(f"Unknown scaling {rule!r}. Choose from none, power_of_two and exact.")
    if axis not in (-1, x.dim() - 1):
        return round_scaled(x.movedim(axis, -1), format, -1, scaling, keys, site, tally, slices, amax).movedim(-1, axis)
    library = kernels() if x.is_cpu else None
    if library is None:
        with_triton = triton_rounder(x.device, format, rule, keys is not None)
        if with_triton is None:
            return torch_scaled.round_scaled(x, format, rule, keys, site, tally, slices, amax)
        if not x.data_ptr():
            raise_no_data(x)
        result = torch.empty_like(x)
        source = x if x.stride() == result.stride() else result.copy_(x.detach())
        with_triton(source, result, format, rule, keys, site, tally, slices, amax)
        return result
    layout = _layout(x.shape, x.stride(), slices, format.block, keys is not None)
    if layout is None:
        return round_scaled(x.contiguous(), format, -1, scaling, keys, site, tally, slices, amax)
    result, highest = torch.empty_like(x), (ctypes.c_int32 * slices)()
    if amax is not None:
        highest[:] = [bits_of(amax)] * slices
    library.ipu_round_scaled(
        x.data_ptr() or raise_no_data(x),
        result.data_ptr(),
        layout.blocks,
        grid_of(format).address,
        _RULES[rule],
        format.block,
        highest,
        amax is None and rule in torch_scaled.FOLLOW_THE_TENSOR,
        keys and keys.address,
        site,
        tally and tally.address,
        1 if layout.size < THREADED_ELEMENTS else torch.get_num_threads(),
    )
    return result


class _Layout(NamedTuple):
    blocks: ctypes.Array[ctypes.c_int64]  # `IpuBlocks` of `ops/numerics.h`.
    size: int


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], slices: int, block: int, ordered: bool) -> _Layout | None:
    """None where the kernel cannot walk this memory. `ordered` says that each element's index matters."""
    size, length = math.prod(shape), shape[-1] if shape else 1
    in_memory = sorted((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: -strides[d])
    is_dense = all(strides[d] == math.prod(shape[e] for e in in_memory[i + 1 :]) for i, d in enumerate(in_memory))
    if not is_dense or (slices > 1 and in_memory[0] != 0):
        return None
    others = [d for d in in_memory if d != len(shape) - 1]
    if ordered and others != sorted(others):
        return None
    inner = strides[-1] if length > 1 else 1
    if (not block and not ordered) or (inner == 1 and length % (block or 1) == 0):
        length, inner = size // slices, 1  # One long row has the same blocks.
    return _Layout((ctypes.c_int64 * 4)(slices, size // (slices * length * inner), length, inner), size)


def in_units_of_scale(x: Tensor, format: Format, scaling: str) -> Tensor:
    """The values that `round_scaled` rounds, along the last axis."""
    rule = format.scale_rule or scaling
    return x if rule == "none" else torch_scaled.in_units(x, format, rule, 1, None)[0].reshape(x.shape)
