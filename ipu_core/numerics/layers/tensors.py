"""Handing tensors to the C++ layers, which trust what they are given."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

PANEL = 16  # The kernels take channels in multiples of this.
_THREADED_WORK = 1 << 16  # In elements. Below it, waking the threads costs more than they save.


def threads_for(elements: int) -> int:
    return 1 if elements < _THREADED_WORK else torch.get_num_threads()


def pixelwise(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def new_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def new_images(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)


def write_images(
    kernel: Callable[..., None],
    arguments: Sequence[Any],
    shape: Sequence[int],
    threads: int,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Run a kernel whose result may be finished on its way out: plus `addend`, zero where `gate` <= 0, then ReLU."""
    result = new_images(shape)
    others = [None if each is None else pixelwise(each) for each in (addend, gate)]
    kernel(*arguments, result.data_ptr(), *addresses(others), relu, threads)
    return result


def addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    """The caller keeps the tensors alive."""
    return [None if each is None else each.data_ptr() for each in tensors]
