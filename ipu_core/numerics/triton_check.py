"""Compares the Triton kernel on a device with torch operations on the CPU, before its results are trusted."""

from __future__ import annotations

import contextlib
import math
from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from ipu_core.formats import Format
from ipu_core.numerics import torch_scaled, triton_rounding
from ipu_core.numerics.keys import Keys, fold
from ipu_core.numerics.tally import Tally

_SHAPE = 3, 20, 70  # A slice takes more than one program, and its rows end in a short block.
_SITE = 2**40 + 5
_REMEDY = "Set IPU_CORE_TRITON=0 to round with torch operations instead, and please report this."


def check(device: torch.device, format: Format, rule: str, stochastic: bool) -> None:
    """Raise unless the bits and the counts agree. Every tensor then runs the very code that was compiled for this."""
    slices = _SHAPE[0]
    keys = Keys([fold(1, number) for number in range(slices)]) if stochastic else None
    ours, theirs = Tally(), Tally()
    with _subnormals_kept():
        x = torch.from_numpy(_hard_values(format))
        expected = torch_scaled.round_scaled(x, format, rule, keys, _SITE, theirs, slices, None)
    what = f"{format.name} (scale: {rule}, {'stochastic' if stochastic else 'to nearest'}) on {device}"
    there = x.mT.contiguous().to(device).mT  # Transposed, so that the order of memory is not that of the indices.
    try:
        triton_rounding.round_into(there, there, format, rule, keys, _SITE, ours, slices, None)
        actual = there.cpu()
    except Exception as error:
        raise RuntimeError(f"The Triton kernel failed to round to {what}: {error}\n{_REMEDY}") from error
    wrong = _bits(actual) != _bits(expected)
    if wrong.any():
        given, got, wanted = (each[wrong][0].item() for each in (x, actual, expected))
        fault = f"{int(wrong.sum())} of {x.numel()} values differ, and {given!r} became {got!r} instead of {wanted!r}"
    elif repr(ours) != repr(theirs):
        fault = f"it counted {ours} instead of {theirs}"
    else:
        return
    raise RuntimeError(f"The Triton kernel does not round to {what} as torch operations do: {fault}. {_REMEDY}")


def _hard_values(format: Format) -> np.ndarray:
    """The slices have scales of their own, so the last one's NaN and infinities hide nothing in the others."""
    random = np.random.RandomState(0)  # Its stream is the same in every NumPy.
    octaves = random.uniform(math.log2(format.least) - 3, math.log2(format.largest) + 1, _SHAPE)
    x = (2 ** np.minimum(octaves, 127.9) * random.choice([-1, 1], _SHAPE)).astype(np.float32)
    x.view(np.int32)[:, ::2] &= -1 << max(22 - format.mantissa_bits, 0)  # Half of these are ties.
    x[1] *= np.float32(0.3)  # So that a scale is not always a round number.
    x[:, 1] = random.randint(1, 1 << 24, _SHAPE[::2], dtype=np.int32).view(np.float32)  # Half are float32's subnormals.
    x[:, 3] = np.copysign(0, x[:, 3])
    x[2, 5:9, 0] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    return x


def _bits(x: Tensor) -> Tensor:
    """Torch operations do not say which NaN they give."""
    return x.view(torch.int32).masked_fill(x.isnan(), -1)


@contextlib.contextmanager
def _subnormals_kept() -> Iterator[None]:
    """A program may have told the CPU to flush them, and the expected values would then be the wrong ones."""
    least = torch.ones((), dtype=torch.int32, device="cpu").view(torch.float32)
    flushes = not (least * 2).view(torch.int32).item()
    if flushes:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if flushes:
            torch.set_flush_denormal(True)
