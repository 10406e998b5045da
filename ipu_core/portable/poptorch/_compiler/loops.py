"""`for_loop` and `cond`: a body is traced once in line, between two marks, and then cut out to run as it is due."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, fx

from .._recording import Recording
from .._runtime.arithmetic import Arithmetic
from ..poptorch_core import Error
from .graphs import held_dtype, is_view, operations, remove_dead_code, traced_dtype
from .opaque import Call, call_of, inputs_of


class _Entry(Call):
    pass


class _Exit(Call):
    def __init__(self, entry: _Entry, results_like: list[Tensor], count: int | None) -> None:
        super().__init__(results_like)
        self.entry = entry
        self.count = count  # None for a branch, which runs if its first input is true.


def is_mark(call: Call | None) -> bool:
    return isinstance(call, (_Entry, _Exit))


def record_loop(
    recording: Recording, count: int, body: Callable[..., list[Tensor]], inputs: list[Tensor]
) -> list[Tensor]:
    if recording.training:
        raise Error("for_loop has no gradient, so it can be used only in an inference model.")
    inputs = _traced(inputs)
    entry = _Entry(inputs)
    exit = _Exit(entry, inputs, count)
    recording.calls += [entry, exit]
    carried = entry.record(inputs)
    first_value = carried[0].clone()  # Ties the entry to the exit, even if the body uses none of its inputs.
    outputs = _traced(body(*carried))
    returned = [(tuple(each.shape), each.dtype) for each in outputs]
    if returned != entry.results_like:
        raise Error(f"A for_loop's body must return tensors like its inputs {entry.results_like}, not {returned}.")
    return exit.record([*outputs, first_value])


def record_branch(
    recording: Recording, taken: Tensor, body: Callable[..., list[Tensor]], inputs: list[Tensor]
) -> list[Tensor]:
    """What `body` gives if `taken`, and otherwise zeros, without running it."""
    if recording.training:
        raise Error("cond has no gradient, so it can be used only in an inference model.")
    inputs = [taken, *_traced(inputs)]
    entry = _Entry(inputs)
    condition, *carried = entry.record(inputs)
    outputs = _traced(body(*carried))
    exit = _Exit(entry, outputs, count=None)
    recording.calls += [entry, exit]
    return exit.record([*outputs, condition])


def _traced(tensors: list[Tensor]) -> list[Tensor]:
    return [each.to(traced_dtype(each.dtype)) for each in tensors]


def outline_loops(graph: fx.Graph, arithmetic: Arithmetic, finish: Callable[[fx.Graph], Callable[..., Any]]) -> None:
    """Replace each loop's nodes by one call. `finish` turns a body's graph into a function."""
    entries: dict[Call, fx.Node] = {}
    for number, node in enumerate(operations(graph)):  # An inner loop's exit comes before its outer loop's.
        call = call_of(node)
        if isinstance(call, _Entry):
            entries[call] = node
        elif isinstance(call, _Exit):
            entry = entries[call.entry]
            body, captured = _cut_out(entry, node)
            if call.count is None:
                node.target = _branch(finish(body), call.results_like)
            else:
                node.target = _loop(finish(body), call.count, arithmetic, number)
            node.args = (inputs_of(entry), captured)
    remove_dead_code(graph)


def _cut_out(entry: fx.Node, exit: fx.Node) -> tuple[fx.Graph, list[fx.Node]]:
    """The body as a graph of (list of carried values, *captured values), and the nodes that it captures."""
    inside = {entry: None}
    node = entry.next
    while node is not exit:
        # A view of an outside tensor may be made here and used later too.
        if not is_view(node) or any(source in inside for source in node.all_input_nodes):
            inside[node] = None
        node = node.next
    if any(user not in inside and user is not exit for node in inside for user in node.users):
        raise Error(
            "The body of a for_loop or cond may change no tensor from outside, and pass values on only by "
            "returning them."
        )

    computed, returned = list(inside)[1:], inputs_of(exit)[:-1]
    used = [*(source for node in computed for source in node.all_input_nodes), *returned]
    captured = list(dict.fromkeys(source for source in used if source not in inside))
    body = fx.Graph()
    copies = {}
    for index, source in enumerate([entry, *captured]):
        copies[source] = body.placeholder(f"input_{index}")
        copies[source].meta = dict(source.meta)
    for node in computed:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output([copies[node] for node in returned])
    return body, captured


def _loop(body: Callable[..., Any], count: int, arithmetic: Arithmetic, site: int) -> Callable[..., list[Tensor]]:
    def for_loop(carried: list[Tensor], captured: list[Tensor]) -> list[Tensor]:
        for _ in arithmetic.iterations(site, count):
            carried = body(carried, *captured)
        return [each.clone() for each in carried]  # One may be a buffer that is yet to be overwritten.

    return for_loop


def _branch(body: Callable[..., Any], results_like: list[Any]) -> Callable[..., list[Tensor]]:
    def branch(inputs: list[Tensor], captured: list[Tensor]) -> list[Tensor]:
        if inputs[0]:
            return body(inputs, *captured)
        return [torch.zeros(shape, dtype=held_dtype(dtype), device=inputs[0].device) for shape, dtype in results_like]

    return branch
