"""Launches the Triton kernel. Nothing here makes the host wait for the GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ipu_core.formats import Format
from ipu_core.numerics.grids import bits_of, grid_of
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.tally import Tally
from ipu_core.numerics.torch_scaled import FOLLOW_THE_TENSOR
from ipu_core.numerics.triton_kernel import round_tiles
from ipu_core.numerics.triton_walk import Walk, walk_of

TILE = 1024  # The values of one program.
# A fused multiply-add rounds once where the C++ rounds twice, and the hash overflows by design.
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "sanitize_overflow": False}


def round_into(
    x: Tensor,
    result: Tensor,
    format: Format,
    rule: str,
    keys: Keys | None,
    site: int,
    tally: Tally | None,
    slices: int,
    amax: float | None,
) -> None:
    """As `round_scaled` along the last axis. `x` is not empty, and `result` has its strides and may be `x` itself."""
    device, shape, strides = x.device, x.shape, x.stride()
    # An upload is ordered only before what follows on its own stream, so each stream has its own copies.
    stream = torch.cuda.current_stream(device).cuda_stream if x.is_cuda else 0
    counts = (tally or Tally()).counters_on(device, seen=x.numel())
    highest = None if rule == "none" else x.new_full((slices,), bits_of(amax or 0.0), dtype=torch.int32)

    def launch(rule: str, block: int, keys: Keys | None) -> None:
        walk, axes = _walk_on(device, stream, shape, strides, slices, block, keys is not None)
        width = block or 1
        tiles = -(-walk.runs * width // TILE)
        keys_there = None if keys is None else _keys_on(device, stream, keys)
        values = x, result, counts, highest, keys_there, _as_int64(site)
        layout = axes, len(walk.axes), tiles, *walk[1:]
        round_tiles[(slices * tiles,)](*values, *layout, *_grid(format), rule, TILE // width, width, **_OPTIONS)

    with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensor is.
        if amax is None and rule in FOLLOW_THE_TENSOR:
            launch("measure", 0, None)
        launch(rule, format.block if rule != "none" else 0, keys)


@functools.lru_cache(maxsize=None)
def _grid(format: Format) -> tuple[int, ...]:
    grid = grid_of(format)
    limits = grid.dropped_bits, grid.least_normal, grid.large, grid.largest
    return (*limits, -grid.negative_zero, bits_of(grid.anchor), bits_of(grid.error_scale))


@functools.lru_cache(maxsize=4096)
def _walk_on(device: torch.device, stream: int, *layout: Any) -> tuple[Walk, Tensor]:
    walk = walk_of(*layout)
    return walk, _upload([field for axis in walk.axes for field in axis], device)


@functools.lru_cache(maxsize=64)
def _keys_on(device: torch.device, stream: int, keys: Keys) -> Tensor:
    """The kernel folds the site in, so that one upload serves a whole micro batch."""
    return _upload([_as_int64(key) for key in keys.values], device)


def _upload(values: list[int], device: torch.device) -> Tensor:
    table = torch.tensor(values, dtype=torch.int64, device="cpu")
    # From memory that is not pinned, a copy may wait for the GPU.
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _as_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
