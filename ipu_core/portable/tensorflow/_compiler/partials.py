"""TensorFlow's matmuls and convolutions with half partials, by the model in `numerics/partials.py`."""

from __future__ import annotations

import math
from typing import Sequence

import tensorflow as tf

from ipu_core.numerics import plans
from ipu_core.numerics.conv_geometry import geometry

from .graph import Node
from .kernels import Mode, multiply

MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
_CONV2D = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")


def is_convolution(node: Node) -> bool:
    return node.kind.startswith(("Conv2D", "Conv3D", "DepthwiseConv2d"))


def with_half_partials(
    node: Node, inputs: Sequence[tf.Tensor], result: tf.TensorShape, mode: Mode
) -> tuple[tf.Tensor, tf.Tensor]:
    """The node's result, and the counts of what rounding did."""
    is_supported = node.op.get_attr("data_format") == b"NHWC" if node.kind in _CONV2D else "MatMul" in node.kind
    if not is_supported:
        raise NotImplementedError(
            f"Half partials are emulated for tf.matmul and NHWC 2-D convolutions, not for the {node.kind} {node.path}. "
            "Put it under scopes.partials_type(np.float32)."
        )
    shapes = [*(each.shape for each in inputs), result]
    if not all(shape.is_fully_defined() for shape in shapes):
        raise ValueError(f"Half partials need static shapes, as an IPU does, but {node.path} has {shapes}.")
    return (_convolve if node.kind in _CONV2D else _matmul)(node, inputs, result.as_list(), mode)


def _matmul(node: Node, inputs: Sequence[tf.Tensor], shape: list[int], mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
    flags = ("transpose_a", "transpose_b") if node.kind == "MatMul" else ("adj_x", "adj_y")
    operands, layouts = [], []
    for operand, flag in zip(inputs, flags):
        rows, columns = operand.shape.as_list()[-2:]
        whole = [*shape[:-2], rows, columns]
        operands.append(operand if operand.shape == whole else tf.broadcast_to(operand, whole))
        order = (0, 2, 1) if node.op.get_attr(flag) else (0, 1, 2)
        for sizes in ((math.prod(shape[:-2]), rows, columns), (rows * columns, columns, 1)):
            layouts.append(tuple(sizes[i] for i in order))
    return multiply([plans.plan_matmul(*layouts)[0]], operands[0], operands[1], shape, mode)


def _convolve(node: Node, inputs: Sequence[tf.Tensor], result: list[int], mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
    """The padding is made explicit, since it may be uneven."""
    op = node.op
    x_shape = result if node.kind == "Conv2DBackpropInput" else inputs[0].shape.as_list()
    kernel_shape = result if node.kind == "Conv2DBackpropFilter" else inputs[1].shape.as_list()
    height, width, group_inputs, outputs = kernel_shape
    padding = _padding(op, x_shape, (height, width))
    batch, rows, columns, channels = (size + sum(sides) for size, sides in zip(x_shape, padding))
    conv = geometry(
        (batch, channels, rows, columns),
        (outputs, group_inputs, height, width),
        op.get_attr("strides")[1:3],
        0,
        op.get_attr("dilations")[1:3],
        channels // group_inputs,
    )
    kernel_strides = (1, outputs, width * group_inputs * outputs, group_inputs * outputs)
    if node.kind == "Conv2D":
        return multiply([plans.plan_forward(conv, kernel_strides)], tf.pad(inputs[0], padding), inputs[1], result, mode)
    if node.kind == "Conv2DBackpropFilter":
        x = tf.pad(inputs[0], padding)
        gradient, counts = multiply([plans.plan_weight_grad(conv)], x, inputs[2], conv.weight_shape, mode)
        return tf.transpose(gradient, (2, 3, 1, 0)), counts
    padded = tf.pad(inputs[2], [(0, 0), *zip(*plans.output_grad_padding(conv)), (0, 0)])
    products = plans.plan_input_grad(conv, kernel_strides)
    gradient, counts = multiply(products, padded, inputs[1], (batch, rows, columns, channels), mode)
    return tf.slice(gradient, [before for before, _ in padding], result), counts


def _padding(op: tf.Operation, x_shape: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
    style = op.get_attr("padding")
    if style == b"EXPLICIT":
        sides = op.get_attr("explicit_paddings")
        return list(zip(sides[::2], sides[1::2]))
    totals = [
        max((extent - 1) * dilation + 1 - (size % stride or stride), 0) if style == b"SAME" else 0
        for size, extent, stride, dilation in zip(
            x_shape, (1, *kernel, 1), op.get_attr("strides"), op.get_attr("dilations")
        )
    ]
    return [(total // 2, total - total // 2) for total in totals]
