"""One process's forward and backward pass over a micro batch, and the values that it keeps between the two."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx

from .._compiler.graphs import aten, held_dtype, operations
from .._compiler.tune import tune
from .cut import Cut
from .parts import Spread
from .schedule import Border

Values = Mapping[fx.Node, Tensor]


class Passes:
    def __init__(
        self,
        cut: Cut,
        spread: Spread,
        process: int,
        device: torch.device,
        sums: Sequence[Tensor | None],
        vmapped: tuple[bool, bool],
    ) -> None:
        """`sums` has an accumulator, or None, for each of the process's gradients. `vmapped` is for each pass."""
        backward, is_last = spread.backward_of(process), process == spread.processes - 1
        self._device = device
        self._forward = _Pass(cut, process, device, vmapped[0], ())
        self._backward = _Pass(cut, backward, device, vmapped[1], sums)
        self._outputs, self._gradients = len(cut.outputs) * is_last, len(cut.gradients[process])
        self._kept = {*self._backward.takes, *self._backward.leaving} - set(cut.sources)
        self._layouts = {node: _Layout(node) for node in (*self._kept, *self._forward.takes, *self._forward.leaving)}
        self._layouts.update(
            {node: _Layout(node) for each in (self._forward, self._backward) for node in each.arriving}
        )
        self.before = Border(self._likes(self._forward.arriving), self._likes(self._backward.leaving))
        self.after = Border(self._likes(self._forward.leaving), self._likes(self._backward.arriving))

    def forward(self, given: Values, arrived: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Values]:
        """`given` has the graph's arguments and the draws. Returns what to send, any outputs, and what to keep."""
        leaving, outputs, values = self._run(self._forward, given, arrived, self._outputs)
        return (
            leaving,
            outputs,
            {node: self._layouts[node].as_traced(values[node]) for node in self._kept & set(values)},
        )

    def backward(self, given: Values, arrived: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """`given` has the graph's arguments and what was kept. Returns what to send, and the gradients."""
        return self._run(self._backward, given, arrived, self._gradients)[:2]

    def _run(
        self, piece: _Pass, given: Values, arrived: Sequence[Tensor], last: int
    ) -> tuple[list[Tensor], list[Tensor], Values]:
        values = dict(given)
        for node, value in zip(piece.arriving, arrived):
            values[node] = self._layouts[node].unpacked(value.to(self._device))
        results = piece.function(*(values[node] for node in piece.takes))
        others = len(results) - last
        values.update(zip(piece.gives[:others], results))
        return [self._layouts[node].packed(values[node]) for node in piece.leaving], results[others:], values

    def _likes(self, nodes: Sequence[fx.Node]) -> list[Tensor]:
        return [self._layouts[node].like for node in nodes]


class _Pass:
    def __init__(self, cut: Cut, part: int, device: torch.device, vmapped: bool, sums: Sequence[Tensor | None]) -> None:
        graph, self.takes, self.gives = cut.piece(part)
        self.arriving, self.leaving = cut.arriving[part], cut.arriving[part + 1]
        if vmapped:
            _add_biases_last(graph)
        self.function: Callable[..., list[Tensor]] = tune(graph, device, vmapped, sums)


def _add_biases_last(graph: fx.Graph) -> None:
    """As vmap does. `addmm` starts a long sum from the bias, and so gives other last bits."""
    for node in operations(graph):
        if node.target is aten.addmm.default and not node.kwargs:
            with graph.inserting_before(node):
                product = graph.call_function(aten.mm.default, node.args[1:])
            product.meta.update(node.meta)
            node.target, node.args = aten.add.Tensor, (product, node.args[0])


class _Layout:
    """Tuning may lay a result out otherwise, but takes a piece's arguments to be laid out as they were traced."""

    def __init__(self, node: fx.Node) -> None:
        traced, self._name = node.meta["val"], node.name
        self._order = sorted(range(traced.dim()), key=lambda axis: -traced.stride(axis))
        if traced.is_contiguous():
            self._order.sort()
        self._inverse = sorted(range(traced.dim()), key=self._order.__getitem__)
        self._is_plain = self._order == sorted(self._order)
        shape = [traced.shape[axis] for axis in self._order]
        self.like = torch.empty(shape, dtype=held_dtype(traced.dtype), device="meta")

    def as_traced(self, value: Tensor) -> Tensor:
        return value.contiguous() if self._is_plain else self.unpacked(value.permute(self._order).contiguous())

    def packed(self, value: Tensor) -> Tensor:
        """Its bytes are all that travels, so they must be what the other process expects."""
        packed = value.permute(self._order).contiguous()
        assert (packed.shape, packed.dtype) == (self.like.shape, self.like.dtype), f"{self._name} is not as traced."
        return packed

    def unpacked(self, packed: Tensor) -> Tensor:
        return packed.permute(self._inverse)
