"""Writing a row program, one step at a time."""

from __future__ import annotations

import dataclasses
import math
from typing import Callable, NamedTuple, Sequence

from ipu_core.formats import Format
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.tally import Tally

from .native import Kind, Op


class Rounding(NamedTuple):
    """As `round_` would round the whole tensor, of which the program's may be the rows from `first_element` on."""

    format: Format
    site: int
    tally: Tally
    keys: Callable[[], Keys | None] | None  # Asked at each call. None is always to nearest.
    kept_from: float | None = None  # Values from here down are masks, and stay as they are.
    first_element: int | None = None


@dataclasses.dataclass(eq=False)
class Value:
    """Numbers that steps read or write. All but scratch values and the product are a tensor of the kernel's."""

    kind: Kind
    shape: tuple[int, ...] = ()  # An input is broadcast to it.


class Step(NamedTuple):
    op: Op
    to: Value
    sources: tuple[Value, ...]
    scalar: float = 0.0
    rounding: Rounding | None = None


class Program:
    """Its values have the same number of elements and the same last dimension, and are matched in row-major order."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.rows, self.columns = math.prod(shape[:-1]), shape[-1]
        self.product: Value | None = None
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.steps: list[Step] = []

    def multiply(self) -> Value:
        """The product of the kernel's last two arguments: matrices, or batches of them with one or two dimensions."""
        self.product = Value(Kind.RESULT_OF_PRODUCT)
        return self.product

    def read(self, shape: Sequence[int]) -> Value:
        """The kernel's next argument."""
        self.inputs.append(Value(Kind.ROWS, tuple(shape)))
        return self.inputs[-1]

    def read_row_numbers(self, shape: Sequence[int]) -> Value:
        """The kernel's next argument, with one number for each row of `shape`."""
        self.inputs.append(Value(Kind.ROW_NUMBERS, (*shape[:-1], 1)))
        return self.inputs[-1]

    def step(self, op: Op, *sources: Value, scalar: float = 0.0, rounding: Rounding | None = None) -> Value:
        self.steps.append(Step(op, Value(Kind.SCRATCH), sources, scalar, rounding))
        return self.steps[-1].to

    def round(self, value: Value, rounding: Rounding, *row_numbers: Value) -> Value:
        """With `row_numbers`, the value has only those rows of the tensor that is being rounded."""
        op, limit = Op.ROUND_STOCHASTICALLY if rounding.keys else Op.ROUND, rounding.kept_from
        if limit is None:
            return self.step(op, value, *row_numbers, rounding=rounding)
        rounded = self.step(op, self.step(Op.KEEP_ABOVE, value, value, scalar=limit), *row_numbers, rounding=rounding)
        return self.step(Op.RESTORE_BELOW, rounded, value, scalar=limit)

    def add_to(self, total: Value, value: Value) -> None:
        """Changes an input, whose elements must not overlap."""
        self.steps.append(Step(Op.ADD, total, (total, value)))

    def copy_to(self, destination: Value, value: Value, by_columns: bool) -> None:
        """Changes an input. `by_columns` is for one whose rows are not dense."""
        self.steps.append(Step(Op.COPY_BY_COLUMNS if by_columns else Op.COPY, destination, (value,)))

    def write(self, value: Value, shape: Sequence[int]) -> Value:
        """Make a value the kernel's next result."""
        if value.kind is not Kind.SCRATCH:
            value = self.step(Op.COPY, value)
        value.kind, value.shape = Kind.ROWS, tuple(shape)
        self.outputs.append(value)
        return value

    def may_overwrite(self, input: Value) -> list[int]:
        """The places of the outputs that are written no earlier than the last step that reads this input."""
        last = max((number for number, step in enumerate(self.steps) if input in step.sources), default=0)
        later = [step.to for step in self.steps[last:] if step.to.kind is input.kind is Kind.ROWS]
        return [self.outputs.index(each) for each in later if each in self.outputs]

    def write_column_sums(self, value: Value, shape: Sequence[int]) -> Value:
        self.outputs.append(Value(Kind.COLUMN_SUMS, tuple(shape)))
        self.steps.append(Step(Op.SUM_COLUMNS, self.outputs[-1], (value,)))
        return self.outputs[-1]

    def write_moments(self, value: Value, shape: Sequence[int], eps: float) -> tuple[Value, Value]:
        """Each row's mean, and the inverse of its deviation."""
        mean, inverse = (Value(Kind.ROW_NUMBERS, (*shape[:-1], 1)) for _ in range(2))
        self.outputs += [mean, inverse]
        self.steps.append(Step(Op.MOMENTS, mean, (value, mean, inverse), eps))
        return mean, inverse
