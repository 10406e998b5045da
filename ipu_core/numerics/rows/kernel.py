"""Running a row program on tensors."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_core.numerics.grids import grid_of
from ipu_core.numerics.layers.tensors import threads_for
from ipu_core.numerics.plans import row_major

from . import native
from .native import Kind, Op
from .program import Program, Step, Value

_TERMS_PER_ELEMENT = 32  # So many of a matmul's terms cost as much as another step's element.


class _Plan(NamedTuple):
    """For arguments with certain strides."""

    program: native.Program
    copied: list[tuple[int, Sequence[int]]]  # Arguments that C++ cannot walk, and the shape to make each dense in.
    work: int


class Kernel:
    """Takes the program's inputs and then the product's operands, as float32 tensors. Gives new, dense outputs."""

    def __init__(self, library: native.Library, program: Program) -> None:
        self._run, self._program = library.ipu_run_rows, program
        self._slots, places = _assign_slots(program)
        if len(self._slots) > native.MOST_SLOTS or len(program.steps) > native.MOST_STEPS:
            raise ValueError(f"A row program has at most {native.MOST_STEPS} steps and {native.MOST_SLOTS} slots.")
        self._steps = (native.Step * len(program.steps))(*(_native_step(step, places) for step in program.steps))
        self._keys = next((step.rounding.keys for step in program.steps if step.rounding and step.rounding.keys), None)
        self._output_shapes = [_stored_shape(value) for value in program.outputs]
        self._unused = [0] * (len(self._slots) - len(program.outputs) - len(program.inputs))
        self._addresses = ctypes.c_void_p * (len(self._slots) + 2)
        self._plans: dict[tuple[tuple[int, ...], ...], _Plan] = {}

    def __call__(self, *given: Tensor) -> list[Tensor]:
        strides = tuple([each.stride() for each in given])
        plan = self._plans.get(strides) or self._plans.setdefault(strides, self._plan(given))
        arguments = list(given)
        for place, shape in plan.copied:
            arguments[place] = _dense(arguments[place], shape)
        results = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in self._output_shapes]
        addresses = self._addresses(*self._unused, *[each.data_ptr() for each in results + arguments])
        keys = self._keys and self._keys()
        if not self._run(ctypes.addressof(plan.program), addresses, keys and keys.address, threads_for(plan.work)):
            raise MemoryError("There is no memory left for the workspace of a row program.")
        return results

    def _plan(self, given: Sequence[Tensor]) -> _Plan:
        """Also checks the arguments, which the C++ trusts. Their shapes never change."""
        program, copied = self._program, []
        if len(given) != len(program.inputs) + 2 * bool(program.product):
            raise TypeError(f"This row program does not take {len(given)} tensors.")
        for each in given:
            if each.dtype is not torch.float32 or not each.is_cpu or each.is_neg() or not each.data_ptr():
                raise TypeError(f"A row program takes float32 data on the CPU, not {each.dtype} on {each.device}.")
        layouts = {value: _layout(value, _output_strides(value), program) for value in program.outputs}
        changed = {step.to for step in program.steps}
        for place, (value, tensor) in enumerate(zip(program.inputs, given)):
            layouts[value] = _layout(value, tensor.expand(value.shape).stride(), program)
            if layouts[value] is None and value not in changed:
                copied.append((place, value.shape))
                layouts[value] = _layout(value, row_major(value.shape), program)
        if any(layout is None for layout in layouts.values()):
            raise ValueError("A row program cannot write to a tensor with these strides.")
        slots = (native.Slot * len(self._slots))(*(layouts.get(each) or native.Slot(each.kind) for each in self._slots))
        product = native.Product()
        if program.product:
            product = _plan_product(program, given, copied)
        whole_rows = any(step.op >= Op.SOFTMAX for step in program.steps)
        if program.product and whole_rows and program.columns > native.LONGEST_WHOLE_ROW:
            raise ValueError(f"After a matmul, rows of more than {native.LONGEST_WHOLE_ROW} cannot be reduced.")
        sizes = (program.rows, program.columns, whole_rows, len(slots), len(self._steps))
        work = program.rows * program.columns * (len(program.steps) + product.terms // _TERMS_PER_ELEMENT)
        return _Plan(native.Program(*sizes, product, slots, self._steps), copied, work)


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
    position = (rounding.site, rounding.first_element) if rounding else ()
    return native.Step(step.op, places[step.to], a, b, c, step.scalar, *settings, *position)


def _stored_shape(output: Value) -> tuple[int, ...]:
    return tuple(output.shape[each] for each in output.order) or output.shape


def _output_strides(output: Value) -> Sequence[int]:
    strides = row_major(_stored_shape(output))
    return [strides[output.order.index(each)] for each in range(len(output.order))] or strides


def _dense(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.expand(shape).clone(memory_format=torch.contiguous_format)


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
    if len(digits) > 3 or (columns > 1 and strides[-1] != 1):
        return None
    sizes, steps = zip(*[(1, 0)] * (3 - len(digits)), *digits)
    return native.Slot(value.kind, sizes[1:], steps)


def _plan_product(program: Program, given: Sequence[Tensor], copied: list[Any]) -> native.Product:
    left, right = given[-2:]
    rows, terms = left.shape[-2:]
    batch = max(left.shape[:-2], right.shape[:-2], key=len)
    fits = len(batch) <= 2 and all(each.shape[:-2] in (batch, (math.prod(batch),)) for each in (left, right))
    if not (fits and terms and right.shape[-2:] == (terms, program.columns) and math.prod(batch) * rows == program.rows):
        raise ValueError(f"This row program cannot multiply shapes {list(left.shape)} and {list(right.shape)}.")
    inner_batch, operands = batch[-1] if batch else 1, []
    for place, operand in enumerate((left, right), len(given) - 2):
        strides: Sequence[int] = operand.stride()
        if 1 not in strides[-2:]:
            copied.append((place, operand.shape))
            strides = row_major(operand.shape)
        inner = strides[-3] if len(strides) > 2 else 0
        outer = strides[0] if len(strides) == 4 else inner * inner_batch
        operands.append((outer, inner, *strides[-2:]))
    outer, inner, term_stride, column_stride = operands[1]
    return native.Product(terms, rows, inner_batch, operands[0], (outer, inner, column_stride, term_stride))
