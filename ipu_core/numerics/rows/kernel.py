"""Running a row program on tensors."""

from __future__ import annotations

import ctypes
import math
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_core.numerics.grids import grid_of
from ipu_core.numerics.layers.tensors import threads_for
from ipu_core.numerics.plans import row_major
from ipu_core.numerics.rounding import raise_no_data

from . import native
from .native import Kind, Op
from .program import Program, Step, Value

_TERMS_PER_ELEMENT = 32  # So many of a matmul's terms cost as much as another step's element.
NO_WORKSPACE = "There is no memory left for the workspace of a row program."

View = Callable[[Tensor], Tensor]


class Output(NamedTuple):
    shape: tuple[int, ...]
    donor: int | None  # The argument whose memory it takes.


class Plan(NamedTuple):
    """For arguments with certain strides."""

    program: native.Program
    offsets: list[int]  # For each address, in bytes: from an argument to its view.
    copies: list[tuple[int, View]]  # For arguments that the C++ cannot walk as they are.
    work: int


class Kernel:
    """Takes the program's inputs and then the product's operands, as float32 tensors. Gives new, dense outputs.

    `views` has a function for each argument, which gives the tensor that is meant. One that only makes a view is called
    once: between matmuls the caches are cold, and each call of torch takes tens of microseconds.
    `donated` has, for some outputs, a dense argument whose memory to take. See `Program.may_overwrite`.
    """

    def __init__(
        self,
        library: native.Library,
        program: Program,
        views: Sequence[View] = (),
        donated: Mapping[int, int] | None = None,
    ) -> None:
        self._run, self._program = library.ipu_run_rows, program
        self._views = views or [_itself] * (len(program.inputs) + 2 * bool(program.product))
        self._slots, places = _assign_slots(program)
        if len(self._slots) > native.MOST_SLOTS or len(program.steps) > native.MOST_STEPS:
            raise ValueError(f"A row program has at most {native.MOST_STEPS} steps and {native.MOST_SLOTS} slots.")
        self._steps = (native.Step * len(program.steps))(*(_native_step(step, places) for step in program.steps))
        self.keys = next((step.rounding.keys for step in program.steps if step.rounding and step.rounding.keys), None)
        self.outputs = [Output(value.shape, (donated or {}).get(place)) for place, value in enumerate(program.outputs)]
        written = {step.to for step in program.steps}
        self.changed = [place for place, value in enumerate(program.inputs) if value in written]
        self._addresses = ctypes.c_void_p * (len(program.outputs) + len(self._views))
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}

    def __call__(self, *given: Tensor) -> list[Tensor]:
        plan, arguments = self.plan(given), list(given)
        for place, copy in plan.copies:
            arguments[place] = copy(arguments[place])
        results = [given[0].new_empty(shape) if at is None else given[at].view(shape) for shape, at in self.outputs]
        addresses = self._addresses(*[each.data_ptr() + by for each, by in zip(results + arguments, plan.offsets)])
        keys = self.keys and self.keys()
        if not self._run(ctypes.addressof(plan.program), addresses, keys and keys.address, threads_for(plan.work)):
            raise MemoryError(NO_WORKSPACE)
        return results

    def plan(self, given: Sequence[Tensor]) -> Plan:
        """It lasts as long as the kernel."""
        strides = tuple([each.stride() for each in given])
        return self._plans.get(strides) or self._plans.setdefault(strides, self._plan(given))

    def _plan(self, given: Sequence[Tensor]) -> Plan:
        """Also checks the arguments, which the C++ trusts. Their shapes never change."""
        program = self._program
        if len(given) != len(self._views):
            raise TypeError(f"This row program takes {len(self._views)} tensors, not {len(given)}.")
        arguments = [_Argument(tensor, view) for tensor, view in zip(given, self._views)]
        layouts = {value: _layout(value, row_major(value.shape), program) for value in program.outputs}
        for place, (value, argument) in enumerate(zip(program.inputs, arguments)):
            if not _layout(value, argument.tensor.expand(value.shape).stride(), program):
                argument.make_dense(value.shape)
            layout = _layout(value, argument.tensor.expand(value.shape).stride(), program)
            layouts[value] = None if argument.copy and place in self.changed else layout
        if not all(layouts.values()):
            raise ValueError("A row program cannot write to a tensor with these strides.")
        slots = (native.Slot * len(self._slots))(*(layouts.get(each) or native.Slot(each.kind) for each in self._slots))
        product = _plan_product(program, *arguments[-2:]) if program.product else native.Product()
        whole_rows = any(step.op >= Op.SOFTMAX for step in program.steps)
        if program.product and whole_rows and program.columns > native.LONGEST_WHOLE_ROW:
            raise ValueError(f"After a matmul, rows of more than {native.LONGEST_WHOLE_ROW} cannot be reduced.")
        first_tensor = len(slots) - len(layouts)
        sizes = (program.rows, program.columns, whole_rows, first_tensor, len(slots), len(self._steps))
        return Plan(
            native.Program(*sizes, product, slots, self._steps),
            [0] * len(program.outputs) + [each.offset for each in arguments],
            [(place, each.copy) for place, each in enumerate(arguments) if each.copy],
            program.rows * program.columns * (len(program.steps) + product.terms // _TERMS_PER_ELEMENT),
        )


class _Argument:
    """The tensor that the C++ walks: `offset` bytes into the one that is given, or else a `copy` of that."""

    def __init__(self, given: Tensor, view: View) -> None:
        self._given, self._view = given, view
        self.tensor = view(given)
        if any(each.dtype is not torch.float32 or not each.is_cpu or each.is_neg() for each in (given, self.tensor)):
            raise TypeError(f"A row program takes float32 on the CPU, not {given.dtype} on {given.device}.")
        shares = self.tensor.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
        self.offset = (self.tensor.data_ptr() or raise_no_data(given)) - given.data_ptr() if shares else 0
        self.copy: View | None = None if shares else view

    def make_dense(self, shape: Sequence[int]) -> None:
        view = self._view
        self.copy = lambda given: view(given).expand(shape).clone(memory_format=torch.contiguous_format)
        self.tensor, self.offset = self.copy(self._given), 0


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _assign_slots(program: Program) -> tuple[list[Value], dict[Value, int]]:
    """Values that are not needed at once share scratch memory. The tensors come last: outputs, then inputs."""
    last_use = {source: number for number, step in enumerate(program.steps) for source in step.sources}
    slots = [program.product] if program.product else []
    places = dict.fromkeys(slots, 0)
    free: list[int] = []
    for number, step in enumerate(program.steps):
        free += sorted({places[each] for each in step.sources if each in places and last_use[each] == number})
        if step.to.kind is Kind.SCRATCH:
            places[step.to] = free.pop() if free else len(slots)
            slots += [step.to] * (places[step.to] == len(slots))
    tensors = [*program.outputs, *program.inputs]
    places.update({value: place for place, value in enumerate(tensors, len(slots))})
    return [*slots, *tensors], places


def _native_step(step: Step, places: dict[Value, int]) -> native.Step:
    a, b, c = (places[each] for each in (*step.sources, step.sources[0], step.sources[0])[:3])
    rounding: Any = step.rounding
    settings = (grid_of(rounding.format).address, rounding.tally.address) if rounding else ()
    position = (rounding.site, rounding.first_element or 0) if rounding else ()
    return native.Step(step.op, places[step.to], a, b, c, step.scalar, *settings, *position)


def _layout(value: Value, strides: Sequence[int], program: Program) -> native.Slot | None:
    """None unless each row is dense, and three strides reach them all."""
    rows = 1 if value.kind is Kind.COLUMN_SUMS else program.rows
    columns = 1 if value.kind is Kind.ROW_NUMBERS else program.columns
    if (math.prod(value.shape[:-1]), value.shape[-1]) != (rows, columns):
        raise ValueError(f"The shape {list(value.shape)} does not have {rows} rows of {columns}.")
    digits: list[tuple[int, int]] = []
    for size, stride in zip(value.shape[:-1], strides):
        if size > 1 and digits and digits[-1][1] == size * stride:
            digits[-1] = (digits[-1][0] * size, stride)
        elif size > 1:
            digits.append((size, stride))
    by_columns = any(step.to is value and step.op is Op.COPY_BY_COLUMNS for step in program.steps)
    if len(digits) > 3 or (columns > 1 and strides[-1] != 1 and not by_columns):
        return None
    sizes, steps = zip(*[(1, 0)] * (3 - len(digits)), *digits)
    return native.Slot(value.kind, sizes[1:], steps, strides[-1] if by_columns else 1)


def _plan_product(program: Program, *arguments: _Argument) -> native.Product:
    left, right = (each.tensor.shape for each in arguments)
    (rows, terms), batch = left[-2:], max(left[:-2], right[:-2], key=len)
    fits = len(batch) <= 2 and all(each[:-2] in (batch, (math.prod(batch),)) for each in (left, right))
    if not (fits and terms and right[-2:] == (terms, program.columns) and math.prod(batch) * rows == program.rows):
        raise ValueError(f"This row program cannot multiply shapes {list(left)} and {list(right)}.")
    inner_batch, operands = batch[-1] if batch else 1, []
    for argument in arguments:
        if 1 not in argument.tensor.stride()[-2:]:
            argument.make_dense(argument.tensor.shape)
        strides = argument.tensor.stride()
        inner = strides[-3] if len(strides) > 2 else 0
        outer = strides[0] if len(strides) == 4 else inner * inner_batch
        operands.append((outer, inner, *strides[-2:]))
    outer, inner, term_stride, column_stride = operands[1]
    return native.Product(terms, rows, inner_batch, operands[0], (outer, inner, column_stride, term_stride))
