"""Adding large gradients to their accumulators as they are made, while they are in cache, and then freeing them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor, fx

from .graphs import HAS_EFFECT, aten, operations, remove_dead_code, shape_of, sole_user
from .sparse_embeddings import add_by_rows

TOTAL = "total"  # In a node's meta: it adds its one argument to this accumulator.
_LARGE_ELEMENTS = 1 << 18  # Smaller ones are cheaper to add all in one call.
_LARGE_ELEMENTS_IN_PARTS = 1 << 14


def sum_gradients_early(graph: fx.Graph, sums: Sequence[Tensor | None], in_parts: bool) -> None:
    """`sums` has an accumulator, or None, for each of the graph's last outputs. One that is added becomes None.

    With `in_parts`, a gradient that is an unrounded sum is added a term at a time, and an embedding's by its rows.
    """
    output: Any = next(iter(reversed(graph.nodes)))
    results = list(output.args[0])
    for place, total in enumerate(sums, len(results) - len(sums)):
        gradient = results[place]
        least = _LARGE_ELEMENTS_IN_PARTS if in_parts else _LARGE_ELEMENTS
        if total is None or total.numel() < least or gradient.op != "call_function":
            continue
        results[place] = None
        for term in _terms(gradient) if in_parts else [gradient]:
            with graph.inserting_after(term):
                adding = add_by_rows(term, total) if in_parts else None
                if not adding:
                    adding = graph.call_function(_adder(total), (term,))
                    adding.meta[TOTAL] = total
            adding.meta[HAS_EFFECT] = True
    output.args = (results,)
    remove_dead_code(graph)


def add_in_products(graph: fx.Graph) -> None:
    """An unrounded product need never be stored: torch's matmul can add to the sum itself."""
    for node in operations(graph):
        gradient: Any = node.args[0] if TOTAL in node.meta else None
        if gradient and gradient.target is aten.mm.default and sole_user(gradient):
            node.args = gradient.args
            graph.erase_node(gradient)


def _terms(gradient: fx.Node) -> list[fx.Node]:
    """Without recursion, since an unrolled loop's sum is as deep as the loop is long."""
    terms: list[fx.Node] = []
    waiting: list[Any] = [gradient]
    while waiting:
        node = waiting.pop()
        is_sum = node.target is aten.add.Tensor and not node.kwargs and sole_user(node)
        if is_sum and all(_is_like(each, node) for each in node.args):
            waiting += reversed(node.args)
        else:
            terms.append(node)
    return terms


def _is_like(term: Any, node: fx.Node) -> bool:
    is_computed = isinstance(term, fx.Node) and term.op == "call_function"
    return is_computed and term.meta["val"].is_floating_point() and shape_of(term) == shape_of(node)


def _adder(total: Tensor) -> Callable[..., None]:
    def add_to_sum(left: Tensor, right: Tensor | None = None) -> None:
        if right is None:
            total.add_(left)
        else:
            total.addmm_(left, right)

    return add_to_sum
