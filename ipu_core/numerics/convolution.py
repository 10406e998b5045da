"""A convolution's three products with half partials, by the model in `partials.py`.

- Forward: for each kernel position in row-major order, a pass for each group of up to 16 input channels.
- Input gradient: the same, with groups of output channels.
- Weight gradient: a pass for each 16 consecutive (sample, output position) pairs, in row-major order.

A kernel position that meets only padding, or falls between strides, still counts towards its chain.
Activations and their gradients are returned channels-last, and weight gradients contiguous.
"""

from __future__ import annotations

import itertools
from typing import Sequence

import torch

from ipu_core.numerics.conv_geometry import Sizes, geometry
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.partials import check_operands, multiply
from ipu_core.numerics.plans import channels_last, output_grad_padding, plan_forward, plan_input_grad, plan_weight_grad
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
    output = x.new_empty_strided(conv.output_shape, channels_last(conv.output_shape))
    return multiply([plan_forward(conv, weight.stride())], padded, weight, output, keys, site, tally)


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
    padded = _pad_channels_last(grad_out, *output_grad_padding(conv))
    output = grad_out.new_empty_strided(conv.input_shape, channels_last(conv.input_shape))
    return multiply(plan_input_grad(conv, weight.stride()), padded, weight, output, keys, site, tally)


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
    return multiply([plan_weight_grad(conv)], padded, grads, output, keys, site, tally)


def _pad_channels_last(x: torch.Tensor, before: Sequence[int], after: Sequence[int]) -> torch.Tensor:
    x = x.detach().movedim(1, -1)
    if any(before) or any(after):
        sides = itertools.chain.from_iterable(zip(reversed(before), reversed(after)))
        x = torch.constant_pad_nd(x, [0, 0, *sides])
    return x.contiguous()
