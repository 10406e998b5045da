"""Putting a row program in the place of each group of nodes."""

from __future__ import annotations

import operator
from typing import Any, Callable, NamedTuple

from torch import Tensor, fx

from ipu_core.numerics.rows import Kernel, Op, Program, Value, current_library

from .destinations import Place, write_in_place
from .donation import donations
from .graphs import (
    HAS_EFFECT,
    aten,
    call_like,
    is_view,
    operations,
    reader,
    remove_dead_code,
    shape_of,
    stand_in,
    without_reshapes,
)
from .row_groups import Group, find_groups, is_row_value
from .row_ops import row_op


def use_row_programs(graph: fx.Graph) -> None:
    """The library is asked for, and so built, only if the graph has a use for it."""
    ops = {node: op for node in operations(graph) for op in [row_op(node, False)] if op and not op.is_exact}
    library = current_library() if ops else None
    if not library:
        return
    for node in (node for node in ops if node.target is aten.bmm.default):
        _read_heads_in_place(node)
    remove_dead_code(graph)
    write_in_place(graph, {node for node, op in ops.items() if op.multiplies})
    # Backwards, since a group's ops name nodes that an earlier group's program replaces.
    replacements = [_Replacement(group) for group in reversed(find_groups(graph))]
    _sink_views(graph)
    remove_dead_code(graph)
    calls, order = {each.call for each in replacements}, {node: place for place, node in enumerate(graph.nodes)}
    for each in replacements:
        donated = donations(each.call, each.program, [view.is_whole for view in each.views], calls, order)
        each.call.target = _named(Kernel(library, each.program, each.views, donated))


def _read_heads_in_place(product: fx.Node) -> None:
    """Torch copies attention's operands, to make one batch of samples and heads. Our matmul walks both."""
    batch = None
    for place, operand in enumerate(product.args):
        source: Any = operand
        swaps = 0
        while source.target is aten.transpose.int and sorted(each % 3 for each in source.args[1:]) == [1, 2]:
            source, swaps = source.args[0], swaps + 1
        copy = source.args[0] if source.target is aten.reshape.default else source
        if copy.target is not aten.clone.default or shape_of(copy)[2:] != shape_of(source)[1:]:
            continue
        if batch in (None, shape_of(copy)[:2]):
            batch, heads = shape_of(copy)[:2], copy.args[0]
            if swaps % 2:
                with product.graph.inserting_before(product):
                    heads = call_like([*batch, *shape_of(operand)[1:]], aten.transpose.int, heads, 2, 3)
            product.update_arg(place, heads)


class _Replacement:
    """Writes a group's program, and puts a call in the group's place. It is the `Writer` that the ops are given."""

    def __init__(self, group: Group) -> None:
        self._group, self._graph = group, group.last.graph
        self._shape = next(iter(group.ops.values())).shape
        self.program = Program(self._shape)
        self._values: dict[fx.Node, Any] = {}
        self._read: dict[tuple[fx.Node, tuple[int, ...]], Value] = {}
        self._arguments: list[fx.Node] = []
        self._operands: list[fx.Node] = []
        self._replace()

    def _replace(self) -> None:
        with self._graph.inserting_before(self._group.last):
            for node, op in self._group.ops.items():
                self._shape = op.shape
                self._keep(node, op.write(self))
            needed = self._write_outputs()
            bases, self.views = zip(*map(_View.of, (*self._arguments, *self._operands)))
            call = self.call = self._graph.call_function(_not_built, bases)
            call.meta[HAS_EFFECT] = True
            for node, value in needed:
                result = self._graph.call_function(operator.getitem, (call, self.program.outputs.index(value)))
                result.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(result)
        for node in reversed(list(self._group.ops)):
            _erase_with_users(node)

    def rows(self, node: Any) -> Value:
        source = without_reshapes(node)
        if source in self._values and is_row_value(node, self._shape, self._group.ops):
            return self._values[source]
        key = (node, tuple(self._shape))
        if key not in self._read:
            if shape_of(node)[-1:] == self._shape[-1:]:
                self._arguments.append(node)
                self._read[key] = self.program.read(self._shape)
            else:
                self._read[key] = self.program.step(Op.SPREAD, self.row_numbers(node))
        return self._read[key]

    def row_numbers(self, node: Any) -> Value:
        self._arguments.append(node)
        return self.program.read_row_numbers(self._shape)

    def multiply(self, left: fx.Node, right: fx.Node) -> Value:
        self._operands = [left, right]
        return self.program.multiply()

    def add_to(self, total: Tensor, value: Value) -> None:
        @reader
        def gradient_sum() -> Tensor:
            return total

        node = self._graph.call_function(gradient_sum)
        node.meta["val"] = stand_in(total.shape)
        self.program.add_to(self.rows(node), value)

    def fill(self, whole: fx.Node, place: Place, value: Value) -> None:
        self._arguments.append(call_like(place.shape, aten.as_strided.default, whole, *place))
        self.program.copy_to(self.program.read(place.shape), value, by_columns=place.strides[-1] != 1)

    def _keep(self, node: fx.Node, result: Any) -> None:
        if isinstance(result, list):
            self._values.update({user: result[user.args[1]] for user in node.users})  # type: ignore[index]
        elif result:
            self._values[node] = result

    def _write_outputs(self) -> list[tuple[fx.Node, Value]]:
        """The nodes that are needed outside, each with the output that stands for it."""
        needed = []
        for node, value in self._values.items():
            if not self._escapes(node):
                continue
            if is_row_value(node, shape_of(node), self._group.ops):
                value = self.program.write(value, shape_of(node))
            needed.append((node, value))
        return needed

    def _escapes(self, node: fx.Node) -> bool:
        return any(self._escapes(user) if is_view(user) else user not in self._group.ops for user in node.users)


class _View(NamedTuple):
    steps: list[Any]  # Last first.

    @classmethod
    def of(cls, node: Any) -> tuple[fx.Node, _View]:
        """The node whose memory this one views, and the function from that to this."""
        steps = []
        while is_view(node) and len(node.all_input_nodes) == 1 and node.target is not aten.view.dtype:
            steps.append((node.target, node.args[1:], node.kwargs))
            node = node.args[0]
        return node, cls(steps)

    @property
    def is_whole(self) -> bool:
        return all(function is aten.reshape.default for function, _, _ in self.steps)

    def __call__(self, value: Any) -> Tensor:
        for function, arguments, named in reversed(self.steps):
            value = function(value, *arguments, **named)
        return value


def _not_built(*tensors: Tensor) -> None:
    raise AssertionError("A kernel should have taken this function's place.")


def _named(kernel: Kernel) -> Callable[..., list[Tensor]]:
    def row_program(*tensors: Tensor) -> list[Tensor]:
        return kernel(*tensors)

    row_program.row_kernel = kernel  # type: ignore[attr-defined]
    return row_program


def _erase_with_users(node: fx.Node) -> None:
    """What still uses a replaced node is a view or a copy that nothing needs."""
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)


def _sink_views(graph: fx.Graph) -> None:
    """A view of a group's value may have stood before the group's last node, and so before its program."""
    defined: set[fx.Node] = set()
    waiting: dict[fx.Node, list[fx.Node]] = {}
    for node in list(graph.nodes):
        missing = next((each for each in node.all_input_nodes if each not in defined), None)
        if missing:
            waiting.setdefault(missing, []).append(node)
            continue
        ready = [node]
        for each in ready:  # The list grows as it is read.
            defined.add(each)
            for view in waiting.pop(each, []):
                each.append(view)
                ready.append(view)
    graph.lint()
