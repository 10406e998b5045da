"""A convolution's three products with half partials, by the model in `partials.py`.

- Forward: for each kernel position in row-major order, a pass for each group of up to 16 input channels.
- Input gradient: the same, with groups of output channels.
- Weight gradient: a pass for each 16 consecutive (sample, output position) pairs, in row-major order.

A kernel position that meets only padding, or falls between strides, still counts towards its chain.
Activations and their gradients are returned channels-last, and weight gradients contiguous.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Sequence

import numpy as np
import torch

from ipu_core.numerics.conv_geometry import Geometry, Sizes, geometry
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.partials import check_operands, multiply
from ipu_core.numerics.product import LEFT, LOGICAL, OUTPUT, Product, axis, split_into_passes
from ipu_core.numerics.tally import Tally


def conv_half_partials(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    keys: Keys | None = None,
    site: int = 0,
    tally: Tally | None = None,
) -> torch.Tensor:
    """Return the convolution of `x` with `weight`, without a bias."""
    check_operands(x, weight, keys)
    conv = geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    padded = _pad_channels_last(x, conv.padding, conv.padding)
    output = x.new_empty_strided(conv.output_shape, _channels_last(conv.output_shape))
    return multiply([_plan_forward(conv, weight.stride())], padded, weight, output, keys, site, tally)


def conv_input_grad_half_partials(
    grad_out: torch.Tensor,
    weight: torch.Tensor,
    input_shape: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    keys: Keys | None = None,
    site: int = 0,
    tally: Tally | None = None,
) -> torch.Tensor:
    """Return the gradient of a convolution's input, which is also a transposed convolution."""
    check_operands(grad_out, weight, keys)
    conv = geometry(input_shape, weight.shape, stride, padding, dilation, groups)
    conv.check_output_grad(grad_out.shape)
    padded = _pad_channels_last(grad_out, *_output_grad_padding(conv))
    output = grad_out.new_empty_strided(conv.input_shape, _channels_last(conv.input_shape))
    return multiply(_plan_input_grad(conv, weight.stride()), padded, weight, output, keys, site, tally)


def conv_weight_grad_half_partials(
    grad_out: torch.Tensor,
    x: torch.Tensor,
    weight_shape: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    keys: Keys | None = None,
    site: int = 0,
    tally: Tally | None = None,
) -> torch.Tensor:
    """Return the gradient of a convolution's weight."""
    check_operands(grad_out, x, keys)
    conv = geometry(x.shape, weight_shape, stride, padding, dilation, groups)
    conv.check_output_grad(grad_out.shape)
    padded = _pad_channels_last(x, conv.padding, conv.padding)
    grads = _pad_channels_last(grad_out, (), ())
    output = x.new_empty(conv.weight_shape)
    return multiply([_plan_weight_grad(conv)], padded, grads, output, keys, site, tally)


# In the plans, a tensor's name stands for its strides, and `index` for those of the result's logical order.


@functools.lru_cache(maxsize=256)
def _plan_forward(conv: Geometry, weight: tuple[int, ...]) -> Product:
    x = _channels_last(conv.padded_input_shape)
    out, index = _channels_last(conv.output_shape), _row_major(conv.output_shape)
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
def _plan_input_grad(conv: Geometry, weight: tuple[int, ...]) -> list[Product]:
    """Plan a product for each remainder of an input position by the stride.

    Positions with one remainder meet the same kernel positions, so no work goes on those between strides.
    """
    before, after = _output_grad_padding(conv)
    grad = _channels_last((*conv.output_shape[:2], *map(sum, zip(before, conv.outputs, after))))
    out, index = _channels_last(conv.input_shape), _row_major(conv.input_shape)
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
def _plan_weight_grad(conv: Geometry) -> Product:
    x, grad = _channels_last(conv.padded_input_shape), _channels_last(conv.output_shape)
    index = _row_major(conv.weight_shape)
    inputs, outputs = conv.group_inputs, conv.group_outputs
    group, row = [outputs * index[0]], [*index[2:], index[1]]
    return Product(
        batches=axis([conv.groups], left=[inputs], right=[outputs], output=group, logical=group),
        rows=axis([*conv.kernel, inputs], left=[*_times(x[2:], conv.dilation), 1], output=row, logical=row),
        columns=axis([outputs], right=[1], output=[index[0]], logical=[index[0]]),
        terms=axis([conv.batch, *conv.outputs], left=[x[0], *_times(x[2:], conv.stride)], right=[grad[0], *grad[2:]]),
        passes=split_into_passes(conv.batch * math.prod(conv.outputs)),
    )


def _output_grad_padding(conv: Geometry) -> tuple[list[int], list[int]]:
    """Return the zeros needed before and after the output's gradient, so that every lookup is in range."""
    before, after = [], []
    for d, stride in enumerate(conv.stride):
        before.append(max(0, (conv.dilation[d] * (conv.kernel[d] - 1) - conv.padding[d]) // stride))
        after.append(max(0, (conv.inputs[d] - 1 + conv.padding[d]) // stride + 1 - conv.outputs[d]))
    return before, after


def _pad_channels_last(x: torch.Tensor, before: Sequence[int], after: Sequence[int]) -> torch.Tensor:
    x = x.detach().movedim(1, -1)
    if any(before) or any(after):
        sides = itertools.chain.from_iterable(zip(reversed(before), reversed(after)))
        x = torch.constant_pad_nd(x, [0, 0, *sides])
    return x.contiguous()


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def _channels_last(shape: Sequence[int]) -> list[int]:
    batch, *spatial, channel = _row_major([shape[0], *shape[2:], shape[1]])
    return [batch, channel, *spatial]


def _times(strides: Sequence[int], factors: Sequence[int]) -> list[int]:
    return [stride * factor for stride, factor in zip(strides, factors)]
