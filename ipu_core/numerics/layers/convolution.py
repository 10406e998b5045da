"""A 2-D convolution in one group, and its gradients."""

from __future__ import annotations

import ctypes
import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from .library import Library
from .tensors import PANEL, addresses, new_floats, pixelwise, threads_for, write_images

# Beyond these, the weights or a padded image leave a core's cache, and torch's blocking is the better.
_MAX_WEIGHTS = 1 << 17
_MAX_IMAGE_VALUES = 1 << 18
_CHUNK_PIXELS = 240  # Small images go several at a time, so that tiles are full.


class Convolution:
    """`padding` is of zeros: (before, after) for the rows, then for the columns."""

    def __init__(
        self,
        library: Library,
        shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[Sequence[int]],
        dilation: Sequence[int],
    ) -> None:
        images, inputs = shape[:2]
        outputs, _, *kernel = weight_shape
        padded = [side + sum(zeros) for side, zeros in zip(shape[2:], padding)]
        sides = [(padded[d] - dilation[d] * (kernel[d] - 1) - 1) // stride[d] + 1 for d in range(2)]
        line, image, pixels = padded[1] * inputs, math.prod(padded) * inputs, math.prod(sides)
        chunk = max(1, min(images, _CHUNK_PIXELS // pixels, _MAX_IMAGE_VALUES // image))

        self._library = library
        self._shape, self._weight_shape = tuple(shape), tuple(weight_shape)
        self._output_shape = (images, outputs, *sides)
        self._work = images * pixels * math.prod(weight_shape) // PANEL
        self._workspace_stride = -(-(math.prod(weight_shape) + outputs + chunk * image) // PANEL) * PANEL
        self._corners = _offsets([chunk, *sides], [image, stride[0] * line, stride[1] * inputs])
        self._terms = _offsets([*kernel, inputs], [dilation[0] * line, dilation[1] * inputs, 1])
        fields = [*shape, padding[0][0], padding[1][0], *padded, outputs, pixels, math.prod(kernel), chunk]
        fields += [self._workspace_stride, self._corners.ctypes.data, self._terms.ctypes.data]
        self._convolution = (ctypes.c_int64 * len(fields))(*fields)

    @staticmethod
    def suits(shape: Sequence[int], weight_shape: Sequence[int], margins: Sequence[int]) -> bool:
        """`margins` are the zeros on both sides. Threads share out the images, so there must be enough of them."""
        padded = shape[1] * math.prod(side + 2 * margin for side, margin in zip(shape[2:], margins))
        small = 0 < math.prod(weight_shape) <= _MAX_WEIGHTS and 0 < padded <= _MAX_IMAGE_VALUES
        return len(shape) == 4 and small and weight_shape[0] % PANEL == 0 and shape[0] >= torch.get_num_threads()

    @property
    def has_input_gradient(self) -> bool:
        return self._shape[1] % PANEL == 0

    def convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None, **finish: Any) -> Tensor:
        tensors = [pixelwise(images), weight.contiguous(), None if bias is None else bias.contiguous()]
        return self._write(self._library.ipu_convolve, tensors, self._output_shape, finish)

    def input_gradient(self, gradient: Tensor, weight: Tensor, **finish: Any) -> Tensor:
        tensors = [pixelwise(gradient), weight.contiguous()]
        return self._write(self._library.ipu_convolution_input_gradient, tensors, self._shape, finish)

    def weight_gradients(self, gradient: Tensor, images: Tensor) -> list[Tensor]:
        """The weight's and the bias's."""
        threads = threads_for(self._work)
        results = [new_floats(*self._weight_shape), new_floats(self._weight_shape[0])]
        tensors = [pixelwise(gradient), pixelwise(images), self._workspace(threads), *results]
        self._library.ipu_convolution_weight_gradients(self._convolution, *addresses(tensors), threads)
        return results

    def _write(self, kernel: Any, tensors: Sequence[Any], shape: Sequence[int], finish: dict[str, Any]) -> Tensor:
        threads = threads_for(self._work)
        tensors = [*tensors, self._workspace(threads)]
        return write_images(kernel, [self._convolution, *addresses(tensors)], shape, threads, **finish)

    def _workspace(self, threads: int) -> Tensor:
        return new_floats(threads + 1, self._workspace_stride)


def _offsets(counts: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    return (np.asarray(steps) @ np.indices(counts).reshape(len(counts), -1)).astype(np.int32)
