"""Computing a language model's logits a slice at a time, forward and backward, so that they never all exist.

The task takes its loss over slices of the tokens. Here the product before that split, and the products that take the
slices' joined gradients, are cut in the same places. Each slice then runs to its end before the next begins.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from ipu_core.numerics.rows import current_library

from .graphs import (
    ROUNDING,
    aten,
    call_like,
    is_mutation,
    is_random,
    operations,
    remove_dead_code,
    rounding_of,
    schema,
    shape_of,
    sole_user,
    without_reshapes,
)

LEAST_LOGITS = 1 << 23
Bounds = Sequence[Sequence[int]]


def slice_heads(graph: fx.Graph) -> None:
    """For a graph that will have row programs."""
    starts = [_slice_product(node) for node in operations(graph) if node.target is aten.split.Tensor]
    start = next(filter(None, starts), None)
    for node in operations(graph) if start else ():
        if node.target is aten.cat.default and _is_by_rows(node, node, 1):
            _slice_gradients(node, start)
    remove_dead_code(graph)


def _is_by_rows(node: Any, whole: fx.Node, dimension_place: int) -> bool:
    shape = shape_of(whole)
    return len(shape) == 2 and shape.numel() > LEAST_LOGITS and node.args[dimension_place:] in ((), (0,))


def _bounds(slices: Sequence[Tensor]) -> Bounds:
    ends = list(itertools.accumulate(len(each) for each in slices))
    return list(zip([0, *ends], ends))


def _slice_product(split: Any) -> fx.Node | None:
    """Returns the split, as the place before which slices may be computed."""
    whole = split.args[0]
    if not _is_by_rows(split, whole, 2) or any(user.target is not operator.getitem for user in split.users):
        return None
    if len(split.users) != len(split.meta["val"]):  # An unused slice is still to be counted in the tallies.
        return None
    chain = [whole]
    while chain[-1].target is aten.reshape.default or rounding_of(chain[-1]):
        chain.append(chain[-1].args[0])
    product, roundings = chain[-1], [each for each in reversed(chain) if rounding_of(each)]
    if product.target not in (aten.mm.default, aten.addmm.default) or not all(map(sole_user, chain)):
        return None
    *bias, left, right = product.args
    if product.kwargs or shape_of(product) != shape_of(whole) or any(len(shape_of(each)) > 1 for each in bias):
        return None
    if not current_library():  # Nothing else can round a slice with the whole's bits.
        return None
    bounds = _bounds(split.meta["val"])
    for user in list(split.users):
        with split.graph.inserting_before(user):
            (begin, end), columns = bounds[user.args[1]], shape_of(whole)[1]
            piece = call_like((end - begin, columns), product.target, *bias, _rows(left, begin, end), right)
            for each in roundings:
                piece = call_like(shape_of(piece), _only_in_a_row_program, piece)
                rounding = each.meta[ROUNDING][1]
                first = (rounding.first_element or 0) + begin * columns  # The whole may itself be a slice.
                piece.meta[ROUNDING] = _only_in_a_row_program, rounding._replace(first_element=first)
            user.replace_all_uses_with(piece)
    return split


def _only_in_a_row_program(value: Tensor) -> Tensor:
    raise AssertionError("A row program should have taken this rounding's place.")


def _rows(node: fx.Node, begin: int, end: int) -> fx.Node:
    return call_like((end - begin, shape_of(node)[1]), aten.slice.Tensor, node, 0, begin, end)


def _slice_gradients(joined: Any, start: Any) -> None:
    pieces, users = joined.args[0], _users_through_views(joined)
    makers = [_maker(user, joined) for user in users]
    if not all(makers) or not all(map(_can_move, _not_yet_computed([*users], start))):
        return
    made: list[list[fx.Node]] = [[] for _ in users]
    for piece, bounds in zip(pieces, _bounds([each.meta["val"] for each in pieces])):
        for user, maker, so_far in zip(users, makers, made):
            with user.graph.inserting_before(user):
                so_far.append(maker(piece, bounds, so_far))  # type: ignore[misc]
            for node in _not_yet_computed(so_far[-1:], start):
                start.prepend(node)
    for user, so_far in zip(users, made):
        if user.target is aten.mm.default and _is_same(user.args[0], joined):
            user.target, user.args = aten.cat.default, (so_far,)
        else:
            user.replace_all_uses_with(so_far[-1])


def _users_through_views(node: fx.Node) -> list[fx.Node]:
    views = (aten.reshape.default, aten.t.default)
    found = [each for user in node.users for each in (_users_through_views(user) if user.target in views else [user])]
    return list(dict.fromkeys(found))


def _is_same(node: Any, joined: fx.Node) -> bool:
    return without_reshapes(node) is joined and shape_of(node) == shape_of(joined)


def _maker(user: Any, joined: fx.Node) -> Callable[[fx.Node, Sequence[int], list[fx.Node]], fx.Node] | None:
    """For a node that takes the joined gradients: what makes a slice's rows of its result, or its sum so far."""
    if user.target not in (aten.mm.default, aten.sum.dim_IntList) or user.kwargs:
        return None
    (first, second), shape = user.args[:2], shape_of(user)

    def of_inputs(piece: fx.Node, bounds: Sequence[int], so_far: list[fx.Node]) -> fx.Node:
        return call_like((shape_of(piece)[0], shape[1]), aten.mm.default, piece, second)

    def of_weights(piece: fx.Node, bounds: Sequence[int], so_far: list[fx.Node]) -> fx.Node:
        operands = call_like(shape_of(piece)[::-1], aten.t.default, piece), _rows(second, *bounds)
        # A sum that is to be rounded cannot go straight into the accumulator, and is too large to copy for each slice.
        if so_far and any(map(rounding_of, user.users)):
            return call_like(shape, _add_product, so_far[-1], *operands)
        return added(call_like(shape, aten.mm.default, *operands), so_far)

    def of_bias(piece: fx.Node, bounds: Sequence[int], so_far: list[fx.Node]) -> fx.Node:
        return added(call_like(shape, user.target, piece, *user.args[1:]), so_far)

    def added(term: fx.Node, so_far: list[fx.Node]) -> fx.Node:
        return call_like(shape, aten.add.Tensor, so_far[-1], term) if so_far else term

    if user.target is aten.sum.dim_IntList:
        return of_bias if _is_same(first, joined) and list(second or ()) == [0] else None
    if joined in _not_yet_computed([second], joined):
        return None
    if _is_same(first, joined):
        return of_inputs
    return of_weights if first.target is aten.t.default and _is_same(first.args[0], joined) else None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(total, left, right, out=total)


def _not_yet_computed(wanted: list[fx.Node], start: fx.Node) -> list[fx.Node]:
    """Of these nodes and all that they depend on, those from `start` on, in order."""
    needed, found = set(wanted), []
    for node in reversed(start.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
            found.append(node)
        if node is start:
            break
    return found[::-1]


def _can_move(node: fx.Node) -> bool:
    """Random draws come in order, and a loop may hide some."""
    is_known = schema(node) or node.target is operator.getitem or rounding_of(node)
    return bool(is_known) and not is_random(node) and not is_mutation(node)
