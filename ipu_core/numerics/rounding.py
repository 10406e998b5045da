"""Rounds float32 tensors to the values of a scalar format, as an IPU does to float16's."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import NoReturn

import torch

from ipu_core.formats import FLOAT16, Format
from ipu_core.numerics import torch_scaled
from ipu_core.numerics.grids import grid_of
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.native import kernels
from ipu_core.numerics.tally import Tally
from ipu_core.numerics.triton_choice import triton_rounder

_CACHE_LINE = 64
THREADED_ELEMENTS = 1 << 16  # below this, waking the threads costs more than they save


def round_half_(x: torch.Tensor, keys: Keys | None = None, site: int = 0, tally: Tally | None = None) -> torch.Tensor:
    return round_(x, FLOAT16, keys, site, tally)


def round_(
    x: torch.Tensor, format: Format, keys: Keys | None = None, site: int = 0, tally: Tally | None = None
) -> torch.Tensor:
    """Round a float32 tensor to a scalar format's values in place, unseen by autograd, and return it.

    Without `keys`, round to nearest even. With them, round away from zero with a probability equal to the
    distance from the neighbour nearer zero, as a share of the gap. That is exact from half the format's least
    value up; below, the probability is cut to 24 bits. Overflow and infinities saturate. NaN and subnormals are
    kept, and so is the sign of zero if the format has one.

    The random bits depend only on the key, `site` and the element's logical index. With several keys, `x[i]`
    is rounded as it would be alone with the key `keys.values[i]`.
    """
    return round_into(x, x, format, keys, site, tally)


def round_into(
    x: torch.Tensor, result: torch.Tensor, format: Format, keys: Keys | None, site: int, tally: Tally | None
) -> torch.Tensor:
    """As `round_`, into a `result` that has the strides of `x`."""
    # This runs after nearly every operation of a step, so whatever depends only on the layout is cached.
    if x.dtype is not torch.float32:
        raise TypeError(f"Rounding takes values held in float32, not a {x.dtype} tensor.")
    key_count = 1 if keys is None else keys.count
    library = kernels() if x.is_cpu else None
    if library is None:
        _check_layout(x.shape, x.stride(), key_count)
        with_triton = triton_rounder(x.device, format, "none", keys is not None)
        if with_triton is None:
            # Like the kernels, leave autograd's version counter alone.
            result.data.copy_(torch_scaled.round_scaled(x.data, format, "none", keys, site, tally, key_count, None))
        elif x.numel():
            if not x.data_ptr():
                raise_no_data(x)
            with_triton(x, result, format, "none", keys, site, tally, key_count, None)
        return result
    _, plan, size = _plan(library, x.shape, x.stride(), key_count)
    if size:
        library.ipu_round(
            x.data_ptr() or raise_no_data(x),
            result.data_ptr(),
            plan,
            grid_of(format).address,
            keys and keys.address,
            site,
            False,  # PopTorch has no switch for NaN on overflow.
            tally and tally.address,
            1 if size < THREADED_ELEMENTS else torch.get_num_threads(),
        )
    return result


def raise_no_data(x: torch.Tensor) -> NoReturn:
    raise TypeError(f"The rounding kernels need real data, and this {type(x).__name__} has none.")


@functools.lru_cache(maxsize=4096)
def _plan(
    library: ctypes.CDLL, shape: tuple[int, ...], strides: tuple[int, ...], key_count: int
) -> tuple[object, ctypes.c_void_p, int]:
    """Return a buffer to keep alive, the address of the plan within it, and the number of elements."""
    _check_layout(shape, strides, key_count)
    size = math.prod(shape)
    buffer = ctypes.create_string_buffer(library.ipu_plan_bytes() + _CACHE_LINE)
    plan = ctypes.c_void_p((ctypes.addressof(buffer) + _CACHE_LINE) & -_CACHE_LINE)
    if size:
        dimensions = ctypes.c_int64 * len(shape)
        library.ipu_plan_rounding(plan, len(shape), dimensions(*shape), dimensions(*strides), key_count > 1)
    return buffer, plan, size


@functools.lru_cache(maxsize=4096)
def _check_layout(shape: tuple[int, ...], strides: tuple[int, ...], key_count: int) -> None:
    if key_count > 1 and tuple(shape[:1]) != (key_count,):
        raise ValueError(f"{key_count} keys need a first dimension of {key_count}, not shape {list(shape)}.")
    if 0 not in shape and _overlaps(shape, strides):
        raise ValueError(
            f"Cannot round in place: elements share memory (shape {list(shape)}, strides {list(strides)}). "
            "Clone the tensor first."
        )


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dimensions = sorted((stride, size) for stride, size in zip(strides, shape) if size > 1)
    reach = 0
    nested = True
    for stride, size in dimensions:
        nested = nested and stride > reach
        reach += stride * (size - 1)
    if nested or reach + 1 < math.prod(shape):
        return not nested
    # Interleaved dimensions may or may not collide.
    offsets = torch.arange(reach + 1, device="cpu").as_strided(shape, strides)
    return offsets.unique().numel() < offsets.numel()
