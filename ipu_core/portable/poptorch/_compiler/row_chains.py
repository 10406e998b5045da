"""Joining row programs that follow each other into chains, each of which is one call.

A chain runs where its last program was. A node on the way stays ahead of it if their order cannot matter, and a view
or a rounding of its values waits until after it. Any other node ends the chain.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable

import torch
from torch import Tensor, fx

from ipu_core.numerics.rows import Chain, Kernel, Link, Output, current_library

from .graphs import HAS_EFFECT, aten, is_view, only_reads, results, rounding_of

# A chain's memory is all taken as it begins. Beyond this, a call's cost is no longer worth saving.
_MOST_ELEMENTS = 1 << 23


def chain_row_programs(graph: fx.Graph) -> None:
    chain = _OpenChain()
    for node in list(graph.nodes):  # The last is the output, which ends a chain.
        if not chain.takes(node):
            chain.close(before=node)
            chain = _OpenChain()
            chain.takes(node)


class _OpenChain:
    def __init__(self) -> None:
        self._links: list[fx.Node] = []
        self._values: dict[fx.Node, tuple[fx.Node, int]] = {}  # The link that each comes from, and its place there.
        self._waiting: dict[fx.Node, None] = {}  # In the graph's order.
        self._changed: set[fx.Node] = set()
        self._elements = 0

    def takes(self, node: Any) -> bool:
        """False if the chain must run before this node."""
        sources = node.all_input_nodes
        if node.target is operator.getitem and node.args[0] in self._links:
            self._values[node] = node.args
            return True
        if _kernel_of(node) or _is_destination(node):
            return self._waiting.keys().isdisjoint(sources) and self._add(node)
        if any(each in self._values or each in self._waiting or _base(each) in self._changed for each in sources):
            can_wait = is_view(node) or bool(rounding_of(node))
            if can_wait:
                self._waiting[node] = None
            return can_wait
        if not self._links or is_view(node) or node.target is operator.getitem:
            return True
        return only_reads(node) and self._has_room(sum(each.numel() for each in results(node)))

    def close(self, before: fx.Node) -> None:
        if sum(map(bool, map(_kernel_of, self._links))) < 2:
            return
        sources = (each for link in self._links for each in link.all_input_nodes)
        given = list(dict.fromkeys(each for each in sources if each not in self._values))
        places = [(link, place) for link in self._links for place in range(len(_outputs(link)))]
        numbers: dict[Any, int] = {each: number for number, each in enumerate([*given, *places])}
        numbers.update({node: numbers[place] for node, place in self._values.items()})
        links = [
            Link(_kernel_of(each), [numbers[node] for node in each.args] if _kernel_of(each) else [], _outputs(each))
            for each in self._links
        ]
        wanted = [node for node in self._values if any(user not in self._links for user in node.users)]
        library, graph = current_library(), before.graph
        assert library
        with graph.inserting_before(before):
            call = graph.call_function(_named(Chain(library, len(given), links, [numbers[each] for each in wanted])))
            call.args, call.meta[HAS_EFFECT] = tuple(given), True
            for place, node in enumerate(wanted):
                result = graph.call_function(operator.getitem, (call, place))
                result.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(result)
        for node in self._waiting:
            before.prepend(node)
        for link in reversed(self._links):
            for user in list(link.users):
                graph.erase_node(user)
            graph.erase_node(link)

    def _add(self, node: Any) -> bool:
        if not self._has_room(sum(math.prod(each.shape) for each in _outputs(node) if each.donor is None)):
            return False
        self._links.append(node)
        kernel = _kernel_of(node)
        if kernel:
            self._changed.update(_base(node.args[place]) for place in kernel.changed)
        else:
            self._values[node] = node, 0
        return True

    def _has_room(self, elements: int) -> bool:
        self._elements += elements
        return self._elements <= _MOST_ELEMENTS


def _kernel_of(node: fx.Node) -> Kernel | None:
    return getattr(node.target, "row_kernel", None)


def _is_destination(node: fx.Node) -> bool:
    is_empty = node.target is aten.empty.memory_format and node.kwargs.get("dtype") is torch.float32
    return is_empty and "memory_format" not in node.kwargs and any(map(_kernel_of, node.users))


def _outputs(link: Any) -> list[Output]:
    kernel = _kernel_of(link)
    return kernel.outputs if kernel else [Output(tuple(link.args[0]), None)]


def _base(node: Any) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def _named(chain: Chain) -> Callable[..., list[Tensor]]:
    def row_programs(*tensors: Tensor) -> list[Tensor]:
        return chain(*tensors)

    return row_programs
