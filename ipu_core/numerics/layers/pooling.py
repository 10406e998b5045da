"""Max pooling without padding or dilation."""

from __future__ import annotations

import ctypes
import math
from typing import Sequence

import torch
from torch import Tensor

from .library import Library
from .tensors import PANEL, addresses, new_images, pixelwise, threads_for


class MaxPool:
    def __init__(self, library: Library, shape: Sequence[int], window: Sequence[int], stride: Sequence[int]) -> None:
        sides = [(side - size) // step + 1 for side, size, step in zip(shape[2:], window, stride)]
        self._library = library
        self._shape = tuple(shape)
        self._size = math.prod(shape)
        self._output_shape = (*shape[:2], *sides)
        self._pooling = (ctypes.c_int64 * 10)(*shape, *sides, *window, *stride)

    @staticmethod
    def suits(shape: Sequence[int]) -> bool:
        return len(shape) == 4 and shape[1] % PANEL == 0 and 0 not in shape and shape[0] >= torch.get_num_threads()

    def pool(self, images: Tensor) -> list[Tensor]:
        """The maxima, and where each was in its window."""
        tensors = [pixelwise(images), new_images(self._output_shape), new_images(self._output_shape, torch.int32)]
        self._library.ipu_max_pool(self._pooling, *addresses(tensors), threads_for(self._size))
        return tensors[1:]

    def input_gradient(self, gradient: Tensor, choices: Tensor) -> Tensor:
        tensors = [pixelwise(gradient), choices, new_images(self._shape)]
        self._library.ipu_max_pool_gradient(self._pooling, *addresses(tensors), threads_for(self._size))
        return tensors[-1]
