"""Running several row programs with one call of C++.

A matmul leaves Python's code and data out of the caches, so each return to it costs tens of microseconds.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_core.numerics.layers.tensors import threads_for

from . import native
from .kernel import NO_WORKSPACE, Kernel, Output


class Link(NamedTuple):
    """Values are numbered in the order that they arise: the chain's arguments, and then each link's outputs."""

    kernel: Kernel | None  # Without one, the outputs are left empty for later links to fill.
    arguments: Sequence[int]
    outputs: Sequence[Output]


class _Plan(NamedTuple):
    """For arguments with certain strides."""

    programs: Any  # The address of each kernel's.
    addresses: list[tuple[int, int]]  # Those of all the kernels, as a buffer and an offset in bytes.
    work: list[int]


class Chain:
    """Gives the `wanted` values. Any other's memory is used again within the call, once nothing reads it."""

    def __init__(self, library: native.Library, count: int, links: Sequence[Link], wanted: Sequence[int]) -> None:
        """It takes `count` tensors."""
        self._run, self._count, self._links, self._wanted = library.ipu_run_chain, count, links, wanted
        self._shapes = dict(enumerate((each.shape for link in links for each in link.outputs), count))
        self._buffers = _assign_buffers(count, links, wanted)
        last_shapes = {self._buffers[value]: shape for value, shape in self._shapes.items()}
        self._new_shapes = [shape for buffer, shape in sorted(last_shapes.items()) if buffer >= count]
        self._keys = next((link.kernel.keys for link in links if link.kernel and link.kernel.keys), None)
        self._plans: dict[tuple[tuple[int, ...], ...], _Plan | None] = {}

    def __call__(self, *given: Tensor) -> list[Tensor]:
        buffers = [*given, *map(_new_floats, self._new_shapes)]
        strides = tuple([each.stride() for each in given])
        if strides not in self._plans:
            self._plans[strides] = self._plan(buffers)
        plan = self._plans[strides]
        if plan is None:
            del buffers
            return self._one_at_a_time(list(given))
        starts = [each.data_ptr() for each in buffers]
        addresses = (ctypes.c_void_p * len(plan.addresses))(*[starts[buffer] + by for buffer, by in plan.addresses])
        threads = (ctypes.c_int * len(plan.work))(*map(threads_for, plan.work))
        keys = self._keys and self._keys()
        if not self._run(len(plan.work), plan.programs, addresses, keys and keys.address, threads):
            raise MemoryError(NO_WORKSPACE)
        return [self._tensor(value, buffers) for value in self._wanted]

    def _tensor(self, value: int, buffers: list[Tensor]) -> Tensor:
        buffer = buffers[self._buffers[value]]
        return (
            buffer if value < self._count or buffer.shape == self._shapes[value] else buffer.view(self._shapes[value])
        )

    def _plan(self, buffers: list[Tensor]) -> _Plan | None:
        """None if torch must copy some kernel's argument first."""
        programs, work = [], []
        addresses: list[tuple[int, int]] = []
        numbers = itertools.count(self._count)
        for link in self._links:
            outputs = [next(numbers) for _ in link.outputs]
            if link.kernel:
                plan = link.kernel.plan([self._tensor(value, buffers) for value in link.arguments])
                if plan.copies:
                    return None
                programs.append(ctypes.addressof(plan.program))
                addresses += zip((self._buffers[value] for value in (*outputs, *link.arguments)), plan.offsets)
                work.append(plan.work)
        return _Plan((ctypes.c_void_p * len(programs))(*programs), addresses, work)

    def _one_at_a_time(self, values: list[Tensor]) -> list[Tensor]:
        for kernel, arguments, outputs in self._links:
            values += kernel(*[values[i] for i in arguments]) if kernel else [_new_floats(o.shape) for o in outputs]
        return [values[value] for value in self._wanted]


def _new_floats(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _assign_buffers(count: int, links: Sequence[Link], wanted: Sequence[int]) -> list[int]:
    """The buffer of each value. The first `count` are the arguments, and are written only if they are donated."""
    last_use = {value: number for number, link in enumerate(links) for value in link.arguments}
    last_use.update(dict.fromkeys(wanted, len(links)))
    buffers, new = list(range(count)), itertools.count(count)
    held: dict[int, tuple[int, int]] = {}  # Of each buffer that has an output: its size, and its last link.
    free: dict[int, list[int]] = defaultdict(list)  # By size. The last is the likeliest to be in a cache.
    for number, link in enumerate(links):
        for shape, donor in link.outputs:
            size = math.prod(shape)
            if donor is not None:
                buffer = buffers[link.arguments[donor]]
            else:
                buffer = free[size].pop() if free[size] else next(new)
            held[buffer] = size, last_use.get(len(buffers), number)
            buffers.append(buffer)
        for buffer in [each for each, (_, last) in held.items() if last == number]:
            free[held.pop(buffer)[0]].append(buffer)
    return buffers
