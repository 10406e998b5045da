"""Batch norm in training. Its sums and its element-wise halves are separate calls."""

from __future__ import annotations

import math
from typing import Any, Sequence

from torch import Tensor

from .library import Library
from .tensors import PANEL, addresses, new_floats, pixelwise, threads_for, write_images

_MAX_CHANNELS = 256  # As in batch_norm_kernel.h.
_SUMS_FLOATS = 4 * _MAX_CHANNELS  # Room for a thread's ChannelSums.


class BatchNorm:
    def __init__(self, library: Library, shape: Sequence[int]) -> None:
        self._library = library
        self._shape = tuple(shape)
        self._size = math.prod(shape)
        self._channels = shape[1]
        self._extent = (self._size // self._channels, self._channels)

    @staticmethod
    def suits(shape: Sequence[int]) -> bool:
        return len(shape) == 4 and shape[1] % PANEL == 0 and 0 < shape[1] <= min(_MAX_CHANNELS, math.prod(shape) - 1)

    def statistics(
        self, images: Tensor, running_mean: Tensor, running_variance: Tensor, momentum: float, eps: float
    ) -> Sequence[Tensor]:
        """The mean, the inverse deviation, and the next running mean and variance."""
        tensors = [*_dense(images, running_mean, running_variance), new_floats(4, self._channels)]
        self._sum(self._library.ipu_norm_statistics, tensors, momentum, eps)
        return tensors[-1].unbind()

    def normalise(self, images: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor, **finish: Any) -> Tensor:
        """`statistics` are the mean and the inverse deviation, here and below."""
        return self._write(self._library.ipu_normalise, _dense(images, weight, bias, *statistics), finish)

    def weight_gradients(self, gradient: Tensor, images: Tensor, *statistics: Tensor) -> Tensor:
        """Two rows: the weight's and the bias's."""
        tensors = [*_dense(gradient, images, *statistics), new_floats(2, self._channels)]
        self._sum(self._library.ipu_norm_weight_gradients, tensors)
        return tensors[-1]

    def input_gradient(
        self, gradient: Tensor, images: Tensor, weight: Tensor, gradients: Tensor, *statistics: Tensor, **finish: Any
    ) -> Tensor:
        tensors = _dense(gradient, images, weight, *statistics, gradients)
        return self._write(self._library.ipu_norm_input_gradient, tensors, finish)

    def _sum(self, kernel: Any, tensors: list[Tensor], *settings: float) -> None:
        threads = threads_for(self._size)
        sums = new_floats(threads, _SUMS_FLOATS)
        kernel(*addresses(tensors), *self._extent, *settings, sums.data_ptr(), threads)

    def _write(self, kernel: Any, tensors: list[Tensor], finish: dict[str, Any]) -> Tensor:
        arguments = [*addresses(tensors), *self._extent]
        return write_images(kernel, arguments, self._shape, threads_for(self._size), **finish)


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [pixelwise(each) if each.dim() == 4 else each.contiguous() for each in tensors]
