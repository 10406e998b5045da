"""Cross-replica sums over several processes, in as few collectives as their order allows."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np
import tensorflow as tf
import torch

from ipu_core import processes

from .._marks import SUM
from .graph import Node, Value


def in_rounds(nodes: Sequence[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
    """Nodes to run, and then the sums that they have made ready. Stateful nodes keep their order."""
    while nodes:
        ready: list[Node] = []
        sums: list[Node] = []
        later: list[Node] = []
        unknown: set[Value] = set()
        holds_back_state = False
        for node in nodes:
            is_stateful = bool(node.blocks) or node.op._is_stateful
            if (is_stateful and holds_back_state) or not unknown.isdisjoint(_reads(node)):
                holds_back_state |= is_stateful
                later.append(node)
                unknown.update(node.outputs)
            elif node.kind == SUM and node.inputs[0].varying:
                sums.append(node)
                unknown.update(node.outputs)
            else:
                ready.append(node)
        yield ready, sums
        nodes = later


def sum_over_processes(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    totals = tf.nest.flatten(tf.numpy_function(_sum, tensors, [each.dtype for each in tensors])) if tensors else []
    for total, tensor in zip(totals, tensors):
        total.set_shape(tensor.shape)
    return totals


def _sum(*arrays: np.ndarray) -> list[np.ndarray]:
    tensors = [torch.tensor(each) for each in arrays]
    processes.current().sum_(tensors)
    return [each.numpy() for each in tensors]


def _reads(node: Node) -> Iterator[Value]:
    yield from node.inputs
    for block in node.blocks:
        yield from block.results
        for inner in block.nodes:
            yield from _reads(inner)
