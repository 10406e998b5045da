"""Adding large gradients to their accumulators as they are made, while they are in cache, and then freeing them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor, fx

from .graphs import aten, remove_dead_code

_LARGE_ELEMENTS = 1 << 18  # Smaller ones are cheaper to add all in one call.


def sum_gradients_early(graph: fx.Graph, sums: Sequence[Tensor | None]) -> None:
    """`sums` has an accumulator, or None, for each of the graph's last outputs. One that is added becomes None."""
    output: Any = next(iter(reversed(graph.nodes)))
    results = list(output.args[0])
    for place, total in enumerate(sums, len(results) - len(sums)):
        gradient = results[place]
        if total is None or total.numel() < _LARGE_ELEMENTS or gradient.op != "call_function":
            continue
        # An unrounded product need never be stored: the matmul can add to the sum itself.
        in_product = gradient.target is aten.mm.default and list(gradient.users) == [output]
        with graph.inserting_after(gradient):
            results[place] = graph.call_function(_adder(total), gradient.args if in_product else (gradient,))
    output.args = (results,)
    remove_dead_code(graph)


def _adder(total: Tensor) -> Callable[..., None]:
    def add_to_sum(left: Tensor, right: Tensor | None = None) -> None:
        if right is None:
            total.add_(left)
        else:
            total.addmm_(left, right)

    return add_to_sum
