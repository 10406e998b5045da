"""Drawing large dropout masks with our own kernel, which gives torch's draws."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor, fx

from ipu_core.numerics.rows import Library, bernoulli, current_library, draws_as_torch

from . import row_ops
from .graphs import aten, operations, reader, shape_of


def use_own_masks(graph: fx.Graph) -> None:
    for node in operations(graph):
        if node.target is aten.bernoulli.p and _suits(node):
            library = current_library()
            if library and draws_as_torch(library):
                node.target = _drawing_with(library)


def _suits(node: Any) -> bool:
    is_plain = not node.kwargs and node.meta["val"].is_floating_point() and 0 <= node.args[1] <= 1
    return is_plain and shape_of(node).numel() >= row_ops.LEAST_ELEMENTS


def _drawing_with(library: Library) -> Callable[[Tensor, float], Tensor]:
    @reader
    def dropout_mask(like: Tensor, probability: float) -> Tensor:
        # Torch draws in the order of memory.
        return (
            bernoulli(library, like.shape, probability) if like.is_contiguous() else aten.bernoulli.p(like, probability)
        )

    return dropout_mask
