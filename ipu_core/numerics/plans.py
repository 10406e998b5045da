"""Matmuls and convolutions as products for the half partials kernel, in any framework.

Shapes and strides are in torch's order of dimensions. A convolution's activations lie channels-last.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Sequence

import numpy as np

from ipu_core.numerics.conv_geometry import Geometry
from ipu_core.numerics.product import LEFT, LOGICAL, OUTPUT, Product, axis, split_into_passes


@functools.lru_cache(maxsize=1024)
def plan_matmul(
    a_shape: tuple[int, ...], a_strides: tuple[int, ...], b_shape: tuple[int, ...], b_strides: tuple[int, ...]
) -> tuple[Product, tuple[int, ...]]:
    ranks = (len(a_shape), len(b_shape))
    if ranks not in ((2, 2), (3, 3)) or a_shape[:-2] != b_shape[:-2] or a_shape[-1] != b_shape[-2]:
        raise ValueError(
            f"Cannot multiply shapes {list(a_shape)} and {list(b_shape)}: "
            "expected [M, K] and [K, N], or [B, M, K] and [B, K, N]."
        )
    batch, (rows, length), columns = a_shape[:-2], a_shape[-2:], b_shape[-1]
    size = rows * columns
    product = Product(
        batches=axis(batch, left=a_strides, right=b_strides, output=[size], logical=[size]),
        rows=axis([rows], left=[a_strides[-2]], output=[columns], logical=[columns]),
        columns=axis([columns], right=[b_strides[-1]], output=[1], logical=[1]),
        terms=axis([length], left=[a_strides[-1]], right=[b_strides[-2]]),
        passes=split_into_passes(length),
    )
    return product, (*batch, rows, columns)


# In the plans, a tensor's name stands for its strides, and `index` for those of the result's logical order.


@functools.lru_cache(maxsize=256)
def plan_forward(conv: Geometry, weight: tuple[int, ...]) -> Product:
    x = channels_last(conv.padded_input_shape)
    out, index = channels_last(conv.output_shape), row_major(conv.output_shape)
    inputs, outputs = conv.group_inputs, conv.group_outputs
    return Product(
        batches=axis(
            [conv.groups],
            left=[inputs],
            right=[outputs * weight[0]],
            output=[outputs],
            logical=[outputs * index[1]],
        ),
        rows=axis(
            [conv.batch, *conv.outputs],
            left=[x[0], *_times(x[2:], conv.stride)],
            output=[out[0], *out[2:]],
            logical=[index[0], *index[2:]],
        ),
        columns=axis([outputs], right=[weight[0]], output=[1], logical=[index[1]]),
        terms=axis([*conv.kernel, inputs], left=[*_times(x[2:], conv.dilation), 1], right=[*weight[2:], weight[1]]),
        passes=split_into_passes(inputs, range(math.prod(conv.kernel))),
    )


@functools.lru_cache(maxsize=256)
def plan_input_grad(conv: Geometry, weight: tuple[int, ...]) -> list[Product]:
    """Plan a product for each remainder of an input position by the stride.

    Positions with one remainder meet the same kernel positions, so no work goes on those between strides.
    """
    before, after = output_grad_padding(conv)
    grad = channels_last((*conv.output_shape[:2], *map(sum, zip(before, conv.outputs, after))))
    out, index = channels_last(conv.input_shape), row_major(conv.input_shape)
    inputs, outputs = conv.group_inputs, conv.group_outputs
    batches = axis(
        [conv.groups],
        left=[outputs],
        right=[outputs * weight[0]],
        output=[inputs],
        logical=[inputs * index[1]],
    )
    columns = axis([inputs], right=[weight[1]], output=[1], logical=[index[1]])
    kernel_positions = np.array(list(np.ndindex(*conv.kernel)))

    products = []
    for remainder in itertools.product(*map(range, map(min, conv.stride, conv.inputs))):
        rows = axis(
            [conv.batch, *map(len, map(range, remainder, conv.inputs, conv.stride))],
            left=[grad[0], *grad[2:]],
            output=[out[0], *_times(out[2:], conv.stride)],
            logical=[index[0], *_times(index[2:], conv.stride)],
        )
        rows[:, OUTPUT] += np.dot(remainder, out[2:])
        rows[:, LOGICAL] += np.dot(remainder, index[2:])

        sources, misses = np.divmod(np.add(remainder, conv.padding) - kernel_positions * conv.dilation, conv.stride)
        hits = np.flatnonzero(~misses.any(axis=1))
        terms = axis([*conv.kernel, outputs], right=[*weight[2:], weight[0]]).reshape(-1, outputs, 4)
        terms[..., LEFT] = np.dot(sources + before, grad[2:])[:, None] + np.arange(outputs)
        passes = split_into_passes(outputs, hits.tolist())
        products.append(Product(batches, rows, columns, terms[hits].reshape(-1, 4), passes))
    return products


@functools.lru_cache(maxsize=256)
def plan_weight_grad(conv: Geometry) -> Product:
    x, grad = channels_last(conv.padded_input_shape), channels_last(conv.output_shape)
    index = row_major(conv.weight_shape)
    inputs, outputs = conv.group_inputs, conv.group_outputs
    group, row = [outputs * index[0]], [*index[2:], index[1]]
    return Product(
        batches=axis([conv.groups], left=[inputs], right=[outputs], output=group, logical=group),
        rows=axis([*conv.kernel, inputs], left=[*_times(x[2:], conv.dilation), 1], output=row, logical=row),
        columns=axis([outputs], right=[1], output=[index[0]], logical=[index[0]]),
        terms=axis([conv.batch, *conv.outputs], left=[x[0], *_times(x[2:], conv.stride)], right=[grad[0], *grad[2:]]),
        passes=split_into_passes(conv.batch * math.prod(conv.outputs)),
    )


def output_grad_padding(conv: Geometry) -> tuple[list[int], list[int]]:
    """Return the zeros needed before and after the output's gradient, so that every lookup is in range."""
    before, after = [], []
    for d, stride in enumerate(conv.stride):
        before.append(max(0, (conv.dilation[d] * (conv.kernel[d] - 1) - conv.padding[d]) // stride))
        after.append(max(0, (conv.inputs[d] - 1 + conv.padding[d]) // stride + 1 - conv.outputs[d]))
    return before, after


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def channels_last(shape: Sequence[int]) -> list[int]:
    batch, *spatial, channel = row_major([shape[0], *shape[2:], shape[1]])
    return [batch, channel, *spatial]


def _times(strides: Sequence[int], factors: Sequence[int]) -> list[int]:
    return [stride * factor for stride, factor in zip(strides, factors)]
