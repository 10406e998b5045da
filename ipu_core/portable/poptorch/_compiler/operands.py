"""Rounding the operands of matmuls and convolutions, in the forward product and in both backward ones.

Each product rounds afresh from the wide tensors, with blocks along the axis that it sums over. In a convolution that
is the channels of one group at one position, and for the weights' gradient all samples and positions of a channel.
A scalar format has no axis, so the products share one rounded copy of a tensor.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import Tensor, fx

from ipu_core.formats import Format

from .._runtime.arithmetic import Arithmetic
from ..poptorch_core import Error
from .graphs import aten, kind_of, operations, placeholders, results, shape_of
from .partials import SITE_STRIDE
from .trace import Trace

# The place of the left operand. The right one follows it.
_MATMULS = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), 0),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), 1),
}
_UNSUPPORTED = (aten.addbmm, aten._trilinear)
_KEEP_ALL_VALUES = {
    aten._unsafe_view, aten.alias, aten.detach, aten.expand, aten.permute, aten.t, aten.transpose, aten.view,
}  # fmt: skip

Round = Callable[[Tensor, int], Tensor]  # Takes the axis of the blocks, counted from the end.
Blocking = Callable[[Round, Tensor], Tensor]


def round_operands(trace: Trace, arithmetic: Arithmetic) -> None:
    """Rewrite the trace's graph, whose nodes have their sites."""
    products = [node for node in operations(trace.graph) if _has_formats(node)]
    if not products:
        return
    operands = _Operands(trace, arithmetic)
    for node in filter(operands.is_of_the_network, products):
        kind = kind_of(node)
        with trace.graph.inserting_before(node):
            if kind in _MATMULS:
                left = _MATMULS[kind]
                operands.round(node, left, _along(-1))
                operands.round(node, left + 1, _along(-min(2, len(shape_of(node.args[left + 1])))))
            elif kind is aten.convolution:
                transposed, _, groups = node.args[6:9]
                operands.round(node, 0, _channels(1, groups))
                operands.round(node, 1, _channels(0, groups) if transposed else _channels(1, 1))
            elif kind is aten.convolution_backward:
                _split_backward(node, operands)
            elif kind in _UNSUPPORTED:
                raise Error(f"precision.products cannot round the operands of {kind}. Write it with matmul.")


def _has_formats(node: fx.Node) -> bool:
    scope = node.meta.get("scope")
    return bool(scope and any(scope.formats.products)) and any(each.is_floating_point() for each in results(node))


class _Operands:
    def __init__(self, trace: Trace, arithmetic: Arithmetic) -> None:
        self._graph, self._arithmetic = trace.graph, arithmetic
        sources = placeholders(trace.graph)
        self._gradients = trace.gradient_nodes()
        inputs = sources[len(trace.state) :][: len(trace.inputs)]
        from_inputs = self._downstream(inputs)
        from_parameters = self._downstream(sources[: trace.parameter_count])
        self._weights = from_parameters - from_inputs
        floats = [each for each in inputs if any(value.is_floating_point() for value in results(each))]
        self._network = from_parameters | self._downstream(floats)
        self._copies: dict[tuple[fx.Node, Format], fx.Node] = {}

    def is_of_the_network(self, product: fx.Node) -> bool:
        """Not if it is of positions and constants alone, as the angles of a rotary embedding are."""
        return product in self._network

    def round(self, product: fx.Node, place: int, blocking: Blocking, number: int = 0) -> None:
        """`number` tells apart the products that were one node."""
        operand: Any = product.args[place]
        role = "gradients" if operand in self._gradients else "weights" if operand in self._weights else "activations"
        format = getattr(product.meta["scope"].formats.products, role)
        if format is None:
            return
        site = product.meta["site"] + (1 + place + 3 * number) * SITE_STRIDE
        rounding = functools.partial(self._arithmetic.round_operand, site, role, format)
        if format.block:
            product.update_arg(place, self._call(blocking, rounding, operand))
        else:
            product.update_arg(place, self._shared_copy(operand, format, rounding))

    def _shared_copy(self, operand: Any, format: Format, rounding: Round) -> fx.Node:
        if (operand, format) not in self._copies:
            if kind_of(operand) in _KEEP_ALL_VALUES:
                source = self._shared_copy(operand.args[0], format, rounding)
                self._copies[operand, format] = self._graph.node_copy(operand, lambda _: source)
            else:
                self._copies[operand, format] = self._call(_along(-1), rounding, operand)
        return self._copies[operand, format]

    def _call(self, blocking: Blocking, rounding: Round, operand: fx.Node) -> fx.Node:
        def rounded_operand(value: Tensor) -> Tensor:
            return blocking(rounding, value)

        node = self._graph.call_function(rounded_operand, (operand,))
        node.meta.update(val=operand.meta["val"], own_layout=True)
        return node

    def _downstream(self, sources: list[fx.Node]) -> set[fx.Node]:
        found = set(sources)
        for node in operations(self._graph):
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def _split_backward(node: Any, operands: _Operands) -> None:
    """One node gives the gradients of the input, the weights and the bias, which each want other operands."""
    gradient, transposed, groups = node.args[0], node.args[7], node.args[9]
    for result in list(node.users):
        wanted = result.args[1]
        if not node.args[10][wanted]:
            continue
        if wanted == 2:
            result.target, result.args = aten.sum.dim_IntList, (gradient, [0, *range(2, len(shape_of(gradient)))])
            continue
        product = node.graph.node_copy(node)
        product.update_arg(10, [wanted == 0, wanted == 1, False])
        result.update_arg(0, product)
        with node.graph.inserting_before(product):
            if wanted == 0:
                operands.round(product, 0, _channels(1, groups))
                operands.round(product, 2, _channels(1, 1) if transposed else _channels(0, groups))
            else:
                operands.round(product, 0, _positions, number=1)
                operands.round(product, 1, _positions, number=1)


def _along(axis: int) -> Blocking:
    return lambda rounding, value: rounding(value, axis)


def _channels(axis: int, groups: Any) -> Blocking:
    def blocking(rounding: Round, value: Tensor) -> Tensor:
        grouped = value.reshape(*value.shape[:axis], groups, -1, *value.shape[axis + 1 :])
        return rounding(grouped, axis - value.dim()).flatten(axis, axis + 1)

    return blocking


def _positions(rounding: Round, value: Tensor) -> Tensor:
    pixels = value.movedim(1, -1)
    return rounding(pixels.reshape(-1, value.shape[1]), -2).reshape(pixels.shape).movedim(-1, 1)
