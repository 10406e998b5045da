"""Adding an embedding's gradient to its accumulator by the rows that were looked up, since all others are zero."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor, fx

from ipu_core.numerics.rows import MOST_NUMBERED_ROWS, Kernel, Program, Rounding, current_library

from .graphs import aten, rounding_of, shape_of, sole_user


def add_by_rows(term: Any, total: Tensor) -> fx.Node | None:
    """A node that adds `term` to `total`, if it is an embedding's gradient, rounded or not."""
    rounding = rounding_of(term)
    dense = term.args[0] if rounding else term
    if dense.target is not aten.embedding_dense_backward.default or not sole_user(dense):
        return None
    if rounding and not _is_used_once(term):  # Another use would round it, and count it, again.
        return None
    gradient, indices, _, padding, scaled_by_frequency = dense.args
    count = shape_of(indices).numel()
    if scaled_by_frequency or (rounding and not 2 * count <= len(total) <= MOST_NUMBERED_ROWS):
        return None
    summed = _summing_and_rounding(rounding, count, total) if rounding else lambda *given: given
    if not summed:
        return None

    def add_rows_to_sum(gradient: Tensor, indices: Tensor) -> None:
        rows, indices = gradient.reshape(count, -1), indices.reshape(-1)
        total.index_add_(0, *summed(indices, rows if padding < 0 else rows.masked_fill(indices[:, None] == padding, 0)))

    return term.graph.call_function(add_rows_to_sum, (gradient, indices))


def _is_used_once(node: fx.Node) -> bool:
    uses: list[fx.Node] = []
    fx.node.map_arg([(user.args, user.kwargs) for user in node.users], uses.append)
    return uses.count(node) == 1


def _summing_and_rounding(rounding: Rounding, count: int, total: Tensor) -> Callable[..., tuple[Tensor, ...]] | None:
    """A row that is looked up several times is rounded once, with the random bits of its place in the whole table."""
    shape, library = (count, total.shape[1]), current_library()
    if not library:
        return None
    program = Program(shape)
    program.write(program.round(program.read(shape), rounding, program.read_row_numbers(shape)), shape)
    kernel = Kernel(library, program)

    def summed(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        present, places = indices.unique(return_inverse=True)
        numbers = rows.new_zeros(count, 1)
        numbers[: len(present), 0] = present
        (rounded,) = kernel(rows.new_zeros(shape).index_add_(0, places, rows), numbers)
        rounding.tally.seen += total.numel() - rounded.numel()
        return present, rounded[: len(present)]

    return summed
