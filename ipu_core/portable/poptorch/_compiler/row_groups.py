"""Finding the runs of nodes that can be one row program.

A program runs where its last node was. So a group stays open, to more nodes, only until another node needs its values.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch import fx

from ipu_core.numerics.rows import LONGEST_WHOLE_ROW

from .destinations import DESTINATION
from .graphs import aten, is_mutation, is_view, operations, shape_of, without_reshapes
from .row_ops import RowOp, row_op

_MOST_NODES = 16  # No node takes more than ten of a program's steps or slots.


@dataclasses.dataclass(eq=False)
class Group:
    ops: dict[fx.Node, RowOp]  # In the graph's order.
    last: fx.Node
    is_open: bool = True

    @property
    def pays(self) -> bool:
        return not all(op.is_exact for op in self.ops.values())


def find_groups(graph: fx.Graph) -> list[Group]:
    """In the order that their programs run."""
    grouping = _Grouping(graph)
    for node in operations(graph):
        grouping.take(node)
    by_last = {group.last: group for group in grouping.owners.values()}
    return [by_last[node] for node in graph.nodes if node in by_last and by_last[node].pays]


def is_row_value(node: fx.Node, shape: Any, ops: dict[fx.Node, RowOp]) -> bool:
    """Whether a node is one of these ops' values, in the same order, with nothing to broadcast."""
    source = without_reshapes(node)
    op, place = (ops.get(source.args[0]), source.args[1]) if source.target is operator.getitem else (ops.get(source), 0)
    return op is not None and place in op.row_results and _rows(shape_of(node)) == _rows(op.shape) == _rows(shape)


def _rows(shape: Any) -> tuple[int, ...]:
    return (math.prod(shape[:-1]), *shape[-1:])


class _Grouping:
    def __init__(self, graph: fx.Graph) -> None:
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._has_images = any(node.target is aten.convolution.default for node in graph.nodes)
        self.owners: dict[fx.Node, Group] = {}  # Of each op, and of each view of its results.

    def take(self, node: fx.Node) -> None:
        if node.target is operator.getitem or is_view(node):
            if node.args[0] in self.owners:
                self.owners[node] = self.owners[node.args[0]]  # type: ignore[index]
            return
        if node.target is aten.empty_like.default:
            self._detach_empty(node)
        op = row_op(node, self._has_images)
        used = list(dict.fromkeys(self.owners[each] for each in node.all_input_nodes if each in self.owners))
        if op and not self._join_late(node, op, used):
            self._join(node, op, used)
        for group in self.owners.values() if is_mutation(node) else used:
            group.is_open &= group is self.owners.get(node)
        if op and DESTINATION in node.meta:  # What reads the destination does not name this node, and may come next.
            self.owners[node].is_open = False

    def _detach_empty(self, node: Any) -> None:
        """Dropout takes only a shape from its input, which need not close that input's group."""
        like, group = node.meta["val"], self.owners.get(node.args[0])
        if group and group.pays and like.is_contiguous() and like.is_floating_point():
            node.target, node.args = aten.empty.memory_format, (list(like.shape),)
            node.kwargs = {"dtype": torch.float32, "device": like.device}

    def _join_late(self, node: fx.Node, op: RowOp, used: list[Group]) -> bool:
        """A bias's gradient needs nothing else, so it can be summed in a group that has closed."""
        if op.is_exact or op.row_results or not used or used[0].is_open or not self._feeds(used[0], node, op):
            return False
        if len(used[0].ops) == _MOST_NODES:
            return False
        used[0].ops[node], self.owners[node] = op, used[0]
        return True

    def _join(self, node: fx.Node, op: RowOp, used: list[Group]) -> None:
        joined = Group({node: op}, node)
        for group in sorted(used, key=lambda each: -self._places[each.last]):
            if (
                group.is_open
                and self._feeds(group, node, op)
                and _fit_together([*group.ops.values(), *joined.ops.values()])
            ):
                joined.ops.update(group.ops)
                self._move(list(group.ops), group, joined)
        joined.ops = dict(sorted(joined.ops.items(), key=lambda item: self._places[item[0]]))
        self.owners[node] = joined

    def _feeds(self, group: Group, node: fx.Node, op: RowOp) -> bool:
        """Whether the node takes nothing from the group but whole rows, and those only where it can."""
        taken = [each for each in node.args if isinstance(each, fx.Node) and self.owners.get(each) is group]
        as_sources = [each for each in op.sources if each in taken]
        return len(taken) == len(as_sources) and all(is_row_value(each, op.shape, group.ops) for each in taken)

    def _move(self, nodes: list[fx.Node], old: Group, new: Group) -> None:
        for node in nodes:  # The list grows as it is read.
            if self.owners.get(node) is old:
                self.owners[node] = new
                nodes.extend(node.users)


def _fit_together(ops: list[RowOp]) -> bool:
    products = sum(op.multiplies for op in ops)
    too_long = ops[0].shape[-1] > LONGEST_WHOLE_ROW and any(op.reduces_rows for op in ops)
    return len(ops) <= _MOST_NODES and (products == 0 or (products == 1 and not too_long))
