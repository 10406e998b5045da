"""Slices of a fixed size, whose start is known only when the model runs."""

from __future__ import annotations

import torch
from torch import Tensor

from .poptorch_core import Error


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Every `step`th of the positions from `start` to `start + size - 1` along `dim`."""
    return tensor.index_select(dim, _positions("dynamic_slice", tensor, dim, start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input`, with `src` in the positions from `start` to `start + size - 1` along `dim`."""
    positions = _positions("dynamic_update", input, dim, start, size, step=1)
    shape = list(input.shape)
    shape[dim] = size
    if list(src.shape) != shape or src.dtype != input.dtype:
        raise Error(
            f"dynamic_update needs a src of shape {shape} and {input.dtype}, not {list(src.shape)} and {src.dtype}."
        )
    return input.index_copy(dim, positions, src)


def _positions(name: str, tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    if not all(isinstance(each, int) for each in (dim, size, step)) or min(size, step) < 1:
        raise Error(f"{name} takes integers for dim, size and step, the last two positive: got {(dim, size, step)}.")
    if not isinstance(start, Tensor) or start.is_floating_point() or start.numel() != 1:
        raise Error(f"{name} takes its start as a tensor of one integer.")
    if not -tensor.dim() <= dim < tensor.dim() or size > tensor.shape[dim]:
        raise Error(f"{name} cannot take {size} positions along dimension {dim} of shape {tuple(tensor.shape)}.")
    return start.reshape(1).long() + torch.arange(0, size, step, device=start.device)
