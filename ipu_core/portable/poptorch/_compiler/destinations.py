"""Writing a product's result where it would next be copied to, as attention's heads are to be put side by side."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, fx

from .graphs import HAS_EFFECT, aten, operations, remove_dead_code, rounding_of, shape_of, sole_user

DESTINATION = "destination"  # In a node's meta: it copies its first argument into this `Place` in its second.
_COPIES = (aten.cat.default, aten.clone.default)
_ON_THE_WAY = (aten.reshape.default, aten.transpose.int, aten.clone.default)


class Place(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def write_in_place(graph: fx.Graph, products: set[fx.Node]) -> None:
    """Replace a copy of these products' results by an empty tensor, and a node for each that fills its part."""
    for node in reversed(operations(graph)):
        if node.target not in _COPIES or not node.users or not node.meta["val"].is_contiguous():
            continue
        parts = [_trace_back(part, view) for part, view in _parts(node)]
        if not all(source and _without_rounding(source) in products for source, _ in parts):
            continue
        sources = {source for source, _ in parts}
        with graph.inserting_before(next(each for each in graph.nodes if each in sources)):
            settings = {"dtype": torch.float32, "device": node.meta["val"].device}
            whole = graph.call_function(aten.empty.memory_format, (list(shape_of(node)),), settings)
        whole.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(whole)
        for source, view in parts:
            place = Place(tuple(view.shape), view.stride(), int(view.storage_offset()))
            with graph.inserting_after(source):
                filling = graph.call_function(_filler(place), (source, whole))
            filling.meta.update({DESTINATION: place, HAS_EFFECT: True})
        remove_dead_code(graph)


def _parts(copy: Any) -> list[tuple[fx.Node, Tensor]]:
    """Each argument, and a stand-in for the view of the result that it goes to."""
    whole = torch.empty(shape_of(copy), device="meta")
    if copy.target is aten.clone.default:
        return [(copy.args[0], whole)]
    parts, dimension = copy.args[0], copy.args[1] if len(copy.args) > 1 else 0
    if any(len(shape_of(each)) != whole.dim() for each in parts):  # Torch lets an empty vector join anything.
        return [(copy, whole)]
    return list(zip(parts, whole.split([shape_of(each)[dimension] for each in parts], dimension)))


def _trace_back(node: Any, view: Tensor) -> tuple[Any, Tensor]:
    """The node whose values these are, and where they go. Its last reshape is left undone, as rows need no shape."""
    while node.target in _ON_THE_WAY and sole_user(node):
        source = node.args[0]
        if node.target is aten.transpose.int:
            view = view.transpose(*node.args[1:])
        elif source.target in _ON_THE_WAY:
            try:
                view = view.view(shape_of(source))
            except RuntimeError:  # No strides give that shape.
                return None, view
        node = source
    is_rows = sole_user(node) and view.dim() <= 4 and view.shape[-1:] == shape_of(node)[-1:]
    return node if is_rows else None, view


def _without_rounding(node: Any) -> fx.Node:
    return node.args[0] if rounding_of(node) else node


def _filler(place: Place) -> Callable[[Tensor, Tensor], None]:
    def fill_part(values: Tensor, whole: Tensor) -> None:
        whole.as_strided(*place).copy_(values.reshape(place.shape))

    return fill_part
