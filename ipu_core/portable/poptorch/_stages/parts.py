"""Which process runs each traced operation, and in which pass.

A micro batch goes through 2n parts on n processes: the forward passes from the first process to the last, and then
the backward passes from the last to the first. A node's part is its place in that order.
"""

from __future__ import annotations

import bisect
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._compiler.graphs import operations
from .._recording import Recording
from ..poptorch_core import Error

PART = "part"  # The key in a node's meta.


class Spread(NamedTuple):
    processes: int = 1
    ipus: int = 1  # Of one replica. The processes take equal runs of them.
    is_timed: bool = False  # Whether to note when each pass runs.

    def process_of(self, part: int) -> int:
        return min(part, self.backward_of(part))

    def backward_of(self, process: int) -> int:
        return 2 * self.processes - 1 - process

    def refusal(self, what: str) -> Error:
        return Error(f"ipu.stage_processes={self.processes} cannot run {what}. Use ipu.stage_processes=1.")


class Parts:
    """Labels a graph while it is traced. In one process it does nothing."""

    def __init__(self, spread: Spread, recording: Recording) -> None:
        self._spread, self._recording = spread, recording
        self._starts: dict[int, int] = {}  # For each position in the graph at which a part begins, that part.
        # For each block, its position in the graph, and the number of the first of autograd's nodes in it.
        self._blocks: list[tuple[int, int]] = []
        if spread.processes > 1:
            recording.on_block = lambda: self._blocks.append((recording.position(), torch.autograd._get_sequence_nr()))

    def end_forward(self) -> None:
        """Once the nodes have their IPUs. A stage that returns to an earlier IPU stays in the latest process."""
        if self._spread.processes == 1:
            return
        count, ipus, process = *self._spread[:2], 0
        for position, node in enumerate(self._recording.graph.nodes):
            if "location" in node.meta:
                process = max(process, min(node.meta["location"].ipu * count // ipus, count - 1))
            self._starts[position] = process

    def begin_backward(self, loss: Tensor) -> None:
        """Have each of autograd's nodes begin the backward part of the process whose forward part made it."""
        if self._spread.processes == 1:
            return
        last = self._spread.processes - 1
        processes = [0, *(self._starts.get(position, last) for position, _ in self._blocks)]
        numbers = [number for _, number in self._blocks]
        self._begin(self._spread.backward_of(last))
        waiting: list[Any] = [loss.grad_fn]
        seen = {None}
        while waiting:
            node = waiting.pop()
            if node not in seen and node.next_functions:  # One without any stands for a weight.
                seen.add(node)
                process = processes[bisect.bisect_right(numbers, node._sequence_nr())]
                node.register_prehook(functools.partial(self._begin, self._spread.backward_of(process)))
                waiting += [earlier for earlier, _ in node.next_functions]

    def label(self) -> None:
        part = 0
        for position, node in enumerate(self._recording.graph.nodes if self._starts else ()):
            part = self._starts.get(position, part)
            if node.op == "call_function":
                node.meta[PART] = part

    def _begin(self, part: int, *gradients: Any) -> None:
        self._starts[self._recording.position()] = part


def label_writes(graph: fx.Graph) -> None:
    """Making a graph functional ends it with new nodes that write to the buffers. They follow what they write."""
    for node in operations(graph):
        if PART not in node.meta:
            node.meta[PART] = max((source.meta.get(PART, 0) for source in node.all_input_nodes), default=0)
