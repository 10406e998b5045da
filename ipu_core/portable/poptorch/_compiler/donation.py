"""Letting a row program write a result over an argument that nothing will read again, which is then in the cache."""

from __future__ import annotations

import operator
from typing import Any, Collection, Mapping, Sequence

from torch import fx

from ipu_core.numerics.rows import Program

from .graphs import is_mutation, is_view, schema, shape_of


def donations(
    call: fx.Node, program: Program, whole: Sequence[bool], programs: Collection[fx.Node], order: Mapping[fx.Node, int]
) -> dict[int, int]:
    """For some of the outputs, the argument whose memory it takes. `whole` marks those that are read as they lie."""

    def is_done(user: fx.Node) -> bool:
        if is_view(user):
            return all(map(is_done, user.users))
        # Any other function may give its argument back, as a rounding does. `unsafe_split` hides that it gives views.
        is_plain = schema(user) and not is_mutation(user) and "unsafe" not in str(user.target)
        return order[user] < order[call] and (user in programs or bool(is_plain))

    found: dict[int, int] = {}
    arguments: Any = call.args
    for place, (value, node) in enumerate(zip(program.inputs, arguments)):
        is_dense = node.target is operator.getitem and node.args[0] in programs
        fills_rows = is_dense and whole[place] and shape_of(node).numel() == program.rows * program.columns
        if fills_rows and arguments.count(node) == 1 and all(user is call or is_done(user) for user in node.users):
            heir = next((each for each in program.may_overwrite(value) if each not in found), None)
            if heir is not None:
                found[heir] = place
    return found
