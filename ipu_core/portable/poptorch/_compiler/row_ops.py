"""Which nodes a row program can do, and the steps for each.

A node that gives other bits there than in torch is taken or left by its own shapes, and not by its neighbours.
So cutting a transformer into stages changes no value.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import torch
from torch import Tensor, fx

from ipu_core.numerics.rows import MOST_NUMBERED_ROWS, Op, Program, Value

from .destinations import DESTINATION, Place
from .early_sums import TOTAL
from .graphs import aten, call_like, reader, rounding_of, shape_of

# Below these sizes, a call costs more than our kernels save.
LEAST_ELEMENTS, LEAST_COLUMNS = 1 << 14, 16
LEAST_MULTIPLICATIONS, LEAST_ROWS, LEAST_TERMS = 1 << 20, 24, 16

_MEAN = 1  # Among a loss's reductions.
_ARITHMETIC = {
    aten.add: (Op.ADD, Op.ADD_SCALAR),
    aten.sub: (Op.SUBTRACT, None),
    aten.mul: (Op.MULTIPLY, Op.MULTIPLY_SCALAR),
    aten.div: (Op.DIVIDE, Op.DIVIDE_SCALAR),
}
_ACTIVATIONS = {
    ("aten.gelu.default", "none"): Op.GELU,
    ("aten.gelu.default", "tanh"): Op.TANH_GELU,
    ("aten.silu.default", "none"): Op.SILU,
    ("aten.gelu_backward.default", "none"): Op.GELU_GRADIENT,
    ("aten.gelu_backward.default", "tanh"): Op.TANH_GELU_GRADIENT,
    ("aten.silu_backward.default", "none"): Op.SILU_GRADIENT,
}
_SOFTMAXES = {  # By name, as torch 2.0 lacks the second.
    "aten._softmax.default": Op.SOFTMAX,
    "aten._safe_softmax.default": Op.SAFE_SOFTMAX,
    "aten._log_softmax.default": Op.LOG_SOFTMAX,
    "aten._softmax_backward_data.default": Op.SOFTMAX_GRADIENT,
    "aten._log_softmax_backward_data.default": Op.LOG_SOFTMAX_GRADIENT,
}


class Writer(Protocol):
    program: Program

    def rows(self, node: Any) -> Value:
        """A float node's values, broadcast to the shape of the node that is being written."""

    def row_numbers(self, node: Any) -> Value:
        """A float node with one number for each row."""

    def multiply(self, left: fx.Node, right: fx.Node) -> Value: ...

    def add_to(self, total: Tensor, value: Value) -> None: ...

    def fill(self, whole: fx.Node, place: Place, value: Value) -> None: ...


class RowOp(NamedTuple):
    shape: Sequence[int]
    sources: Sequence[Any]  # The arguments that may be values of the same program.
    # Gives the node's value, or a list for a node with several. One that is not in rows is already an output.
    write: Callable[[Writer], Any]
    is_exact: bool = False  # Torch gives the same bits, so on its own it stays with torch.
    multiplies: bool = False
    reduces_rows: bool = False
    row_results: tuple[int, ...] = (0,)  # The places of its results that later steps can read.


def row_op(node: Any, has_images: bool) -> RowOp | None:
    """With `has_images`, a tensor of four dimensions may lie channels-last."""
    if TOTAL in node.meta:
        return _add_to_sum(node)
    if DESTINATION in node.meta:
        return _fill_part(node)
    if not _is_dense_floats(node):
        return None
    rounding = rounding_of(node)
    if rounding:
        is_whole = rounding.first_element is None
        return RowOp(shape_of(node), node.args[:1], lambda w: w.program.round(w.rows(node.args[0]), rounding), is_whole)
    name = str(node.target)
    if name in _SOFTMAXES:
        return _softmax(node, _SOFTMAXES[name])
    activation = _ACTIVATIONS.get((name, node.kwargs.get("approximate", "none")))
    if activation:
        is_image = has_images and len(shape_of(node)) == 4
        return _one_step(node, activation, node.args) if _is_large(shape_of(node)) and not is_image else None
    describe = _DESCRIBERS.get(node.target)
    return describe(node) if describe else None


def _is_dense_floats(node: fx.Node) -> bool:
    """Outputs are dense, and a node keeps the layout that it was traced with."""
    value = node.meta.get("val")
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return _is_floats(first) and first.dim() > 0 and first.numel() > 0 and first.is_contiguous()  # type: ignore[union-attr]


def _is_floats(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _all_floats(arguments: Sequence[Any]) -> bool:
    return all(isinstance(each, fx.Node) and _is_floats(each.meta.get("val")) for each in arguments)


def _is_large(shape: Sequence[int]) -> bool:
    return math.prod(shape) >= LEAST_ELEMENTS and shape[-1] >= LEAST_COLUMNS


def _one_step(node: fx.Node, op: Op, sources: Sequence[Any], scalar: float = 0.0, **kind: Any) -> RowOp | None:
    if not _all_floats(sources):
        return None
    return RowOp(shape_of(node), sources, lambda w: w.program.step(op, *map(w.rows, sources), scalar=scalar), **kind)


def _arithmetic(node: Any) -> RowOp | None:
    with_tensor, with_scalar = _ARITHMETIC[node.target.overloadpacket]
    if node.kwargs or len(node.args) != 2:
        return None
    if type(node.args[1]) in (int, float) and with_scalar:
        return _one_step(node, with_scalar, node.args[:1], node.args[1], is_exact=True)
    return _one_step(node, with_tensor, node.args, is_exact=True)


def _cast(node: Any) -> RowOp | None:
    """All floats are held in float32."""
    return RowOp(shape_of(node), node.args, lambda w: w.rows(node.args[0]), True) if _all_floats(node.args) else None


def _relu_gradient(node: Any) -> RowOp | None:
    return _one_step(node, Op.KEEP_ABOVE, node.args[:2], node.args[2], is_exact=True)


def _masked_fill(node: Any) -> RowOp | None:
    values, mask, filler = node.args

    def write(w: Writer) -> Value:
        return w.program.step(Op.FILL, w.rows(values), w.rows(call_like(shape_of(mask), _floats, mask)), scalar=filler)

    return RowOp(shape_of(node), [values], write, is_exact=True) if _all_floats([values]) else None


@reader
def _floats(values: Tensor) -> Tensor:
    return values.to(torch.float32)


def _softmax(node: Any, op: Op) -> RowOp | None:
    count = 2 if op in (Op.SOFTMAX_GRADIENT, Op.LOG_SOFTMAX_GRADIENT) else 1
    shape = shape_of(node)
    if node.args[count] not in (-1, len(shape) - 1) or not _is_large(shape):
        return None
    return _one_step(node, op, node.args[:count], reduces_rows=True)


def _product(node: Any) -> RowOp | None:
    *bias, left, right = node.args
    shape = shape_of(node)
    if node.kwargs or not _all_floats(node.args):
        return None
    terms = shape_of(left)[-1]
    if terms < LEAST_TERMS or shape[-2] < LEAST_ROWS or shape[-1] < LEAST_COLUMNS:
        return None

    def write(w: Writer) -> Value:
        product = w.multiply(left, right)
        return w.program.step(Op.ADD, product, w.rows(bias[0])) if bias else product

    return RowOp(shape, (), write, multiplies=True) if math.prod(shape) * terms >= LEAST_MULTIPLICATIONS else None


def _column_sums(node: Any) -> RowOp | None:
    source, dimensions = node.args[:2]
    if node.kwargs or not dimensions or not _all_floats([source]) or len(shape_of(source)) < 2:
        return None
    shape = shape_of(source)
    is_dense = source.meta["val"].is_contiguous()
    if sorted(each % len(shape) for each in dimensions) != list(range(len(shape) - 1)) or not is_dense:
        return None

    def write(w: Writer) -> Value:
        return w.program.write_column_sums(w.rows(source), shape_of(node))

    return RowOp(shape, [source], write, row_results=()) if _is_large(shape) else None


def _is_plain_norm(node: fx.Node, source: Any, normalised: Sequence[int], affine: Sequence[Any]) -> bool:
    by_place = all(user.target is operator.getitem for user in node.users)
    floats = _all_floats([source, *filter(None, affine)])
    return by_place and floats and len(normalised) == 1 and _is_large(shape_of(source))


def _layer_norm(node: Any) -> RowOp | None:
    source, normalised, weight, bias, eps = node.args

    def write(w: Writer) -> list[Value]:
        values = w.rows(source)
        moments = w.program.write_moments(values, shape_of(source), eps)
        values = w.program.step(Op.NORMALISE, values, *moments)
        for op, operand in ((Op.MULTIPLY, weight), (Op.ADD, bias)):
            values = w.program.step(op, values, w.rows(operand)) if operand else values
        return [values, *moments]

    is_plain = _is_plain_norm(node, source, normalised, [weight, bias])
    return RowOp(shape_of(source), [source], write, reduces_rows=True) if is_plain else None


def _layer_norm_gradients(node: Any) -> RowOp | None:
    outer, source, normalised, mean, inverse_deviation, weight, _, wanted = node.args

    def write(w: Writer) -> list[Value | None]:
        program, gradient, inverse = w.program, w.rows(outer), w.row_numbers(inverse_deviation)
        values = program.step(Op.NORMALISE, w.rows(source), w.row_numbers(mean), inverse)
        of_weight = of_bias = None
        if wanted[1]:
            of_weight = program.write_column_sums(program.step(Op.MULTIPLY, gradient, values), normalised)
        if wanted[2]:
            of_bias = program.write_column_sums(gradient, normalised)
        gradient = program.step(Op.MULTIPLY, gradient, w.rows(weight)) if weight else gradient
        return [program.step(Op.NORMALISE_GRADIENT, gradient, values, inverse), of_weight, of_bias]

    is_plain = _is_plain_norm(node, source, normalised, [outer, weight])
    return RowOp(shape_of(source), [outer, source], write, reduces_rows=True) if is_plain else None


def _likelihood_gradient(node: Any) -> RowOp | None:
    """The forward pass, which stays with torch, has checked the targets."""
    outer, _, targets, weight, reduction, ignored, total = node.args
    shape = shape_of(node)
    if weight or len(shape) != 2 or shape[1] > MOST_NUMBERED_ROWS:
        return None

    def write(w: Writer) -> Value:
        count = total if reduction == _MEAN else None
        numbers = call_like((shape[0], 1), _target_gradients, outer, targets, ignored, count)
        columns = call_like((shape[0], 1), _as_column, targets)
        return w.program.step(Op.ONE_HOT, w.row_numbers(numbers), w.row_numbers(columns))

    return RowOp(shape, (), write, is_exact=True)


@reader
def _target_gradients(outer: Tensor, targets: Tensor, ignored: int, count: Tensor | None) -> Tensor:
    return torch.where(targets == ignored, 0.0, -(outer if count is None else outer / count))[:, None]


@reader
def _as_column(targets: Tensor) -> Tensor:
    return targets.to(torch.float32)[:, None]


def _add_to_sum(node: Any) -> RowOp | None:
    gradient, total = node.args[0], node.meta[TOTAL]
    if not _is_dense_floats(gradient):
        return None
    return RowOp(shape_of(gradient), [gradient], lambda w: w.add_to(total, w.rows(gradient)), True, row_results=())


def _fill_part(node: Any) -> RowOp:
    (source, whole), place = node.args, node.meta[DESTINATION]
    return RowOp(shape_of(source), [source], lambda w: w.fill(whole, place, w.rows(source)), True, row_results=())


_DESCRIBERS: dict[Any, Callable[[Any], RowOp | None]] = {
    **{overload: _arithmetic for kind in _ARITHMETIC for overload in (kind.Tensor, kind.Scalar)},
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default), _product),
    aten._to_copy.default: _cast,
    aten.masked_fill.Scalar: _masked_fill,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_gradients,
    aten.nll_loss_backward.default: _likelihood_gradient,
    aten.relu.default: lambda node: _one_step(node, Op.RELU, node.args, is_exact=True),
    aten.sum.dim_IntList: _column_sums,
    aten.threshold_backward.default: _relu_gradient,
}
