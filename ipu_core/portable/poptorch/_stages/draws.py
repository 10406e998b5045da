"""The random draws of a run in one process, for a process that runs only some of the stages.

A replica has one stream, which the whole graph uses in turn. So every process makes all the draws, in that order,
and keeps its own. That takes no other process's values, as long as a draw depends only on a shape.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Sequence

import torch
from torch import Tensor, fx

from .._compiler import fusion
from .._compiler.graphs import aten, held_dtype, kind_of
from .._compiler.tune import tune
from .parts import Spread

# These read only the shape of their first argument.
_SHAPED_LIKE = {
    "aten.bernoulli.p", "aten.cauchy", "aten.exponential", "aten.geometric", "aten.log_normal",
    "aten.normal_functional", "aten.rand_like", "aten.randint_like", "aten.randn_like", "aten.random", "aten.uniform",
}  # fmt: skip


class Draws:
    def __init__(
        self, nodes: Sequence[fx.Node], own: Collection[fx.Node], fused: int, spread: Spread, device: torch.device
    ) -> None:
        """`fused` is how many micro batches one process would run at once, and so draw for at once."""
        self._own, self._fused, self._device = own, fused, device
        self._functions = {node: self._as_function(node, spread) for node in nodes}

    def draw(self) -> list[dict[fx.Node, Tensor]]:
        """From the stream that is in use: this process's values for each of the next fused micro batches."""
        kept: list[dict[fx.Node, Tensor]] = [{} for _ in range(self._fused)]
        for node, function in self._functions.items():
            like = self._stand_in(node)
            values = fusion.run_fused(function, [like])[0] if self._fused > 1 else function(like[0])
            for each, value in zip(kept, values) if node in self._own else ():
                each[node] = value
        return kept

    def _stand_in(self, node: fx.Node) -> Tensor:
        """For the argument that gives the shape, in each micro batch. Its values are never read."""
        if not node.all_input_nodes:
            return torch.empty(self._fused, device=self._device)
        like = node.all_input_nodes[0].meta["val"]
        strides = torch.empty_like(torch.empty_strided(like.shape, like.stride(), device="meta")).stride()
        shape, dtype = (self._fused, *like.shape), held_dtype(like.dtype)
        return torch.empty_strided(shape, (like.numel(), *strides), dtype=dtype, device=self._device)

    def _as_function(self, node: fx.Node, spread: Spread) -> Callable[..., Any]:
        sources = node.all_input_nodes
        is_shaped = not _SHAPED_LIKE.isdisjoint(map(str, (node.target, kind_of(node))))
        if sources and not (is_shaped and sources == [node.args[0]]):
            remedy = " Compare torch.rand() with the probabilities instead" * (kind_of(node) is aten.bernoulli)
            raise spread.refusal(f"{node.target}, a random draw that depends on a tensor's values.{remedy}".rstrip("."))
        graph = fx.Graph()
        like = graph.placeholder("like")
        like.meta["val"] = (sources[0] if sources else node).meta["val"]
        graph.output([graph.node_copy(node, lambda _: like)])
        return tune(graph, self._device, self._fused > 1)
