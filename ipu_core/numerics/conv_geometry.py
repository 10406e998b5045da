"""The checked sizes of a convolution."""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence, Union

Sizes = Union[int, Sequence[int]]


class Geometry(NamedTuple):
    """`inputs`, `outputs` and all that follow have one entry for each spatial dimension."""

    batch: int
    groups: int
    group_inputs: int
    group_outputs: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.groups * self.group_inputs, *self.inputs)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.groups * self.group_outputs, *self.outputs)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.groups * self.group_outputs, self.group_inputs, *self.kernel)

    @property
    def padded_input_shape(self) -> tuple[int, ...]:
        return (*self.input_shape[:2], *(size + 2 * pad for size, pad in zip(self.inputs, self.padding)))

    def check_output_grad(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.output_shape:
            raise ValueError(f"grad_out has shape {list(shape)}; the output's is {list(self.output_shape)}.")


def geometry(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Geometry:
    """Check a convolution's arguments. As in torch, one size stands for every spatial dimension."""
    sizes = [(value,) if isinstance(value, int) else tuple(value) for value in (stride, padding, dilation)]
    return _geometry(tuple(input_shape), tuple(weight_shape), groups, *sizes)


@functools.lru_cache(maxsize=1024)
def _geometry(
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    groups: int,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Geometry:
    shapes = f"input shape {list(input_shape)} and weight shape {list(weight_shape)}"
    rank = len(input_shape) - 2
    if rank not in (1, 2, 3) or len(weight_shape) != len(input_shape):
        raise ValueError(f"Expected a batched 1-D, 2-D or 3-D convolution, but got {shapes}.")
    if input_shape[0] < 0 or min(*input_shape[1:], *weight_shape) < 1:
        raise ValueError(f"Only the batch of a convolution may be empty, but got {shapes}.")
    if groups < 1 or input_shape[1] != weight_shape[1] * groups or weight_shape[0] % groups:
        raise ValueError(f"The channels of {shapes} do not agree with groups={groups}.")
    stride = _per_dimension("stride", stride, rank, least=1)
    padding = _per_dimension("padding", padding, rank, least=0)
    dilation = _per_dimension("dilation", dilation, rank, least=1)
    inputs, kernel = input_shape[2:], weight_shape[2:]
    outputs = tuple(
        (inputs[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) // stride[d] + 1 for d in range(rank)
    )
    if min(outputs) < 1:
        raise ValueError(f"The kernel is larger than the padded input, with {shapes}.")
    channels = (weight_shape[1], weight_shape[0] // groups)
    return Geometry(input_shape[0], groups, *channels, inputs, outputs, kernel, stride, padding, dilation)


def _per_dimension(name: str, values: tuple[int, ...], rank: int, least: int) -> tuple[int, ...]:
    if len(values) not in (1, rank) or not all(isinstance(value, int) and value >= least for value in values):
        raise ValueError(f"{name} must be one integer or {rank}, each at least {least}; got {list(values)}.")
    return values * (rank // len(values))
