"""Floating-point exceptions: a check after each operation, where the chip would halt."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from .._nested import walk
from ..poptorch_core import FloatingPointTrap
from .graphs import append_call, has_tag, is_view, kind_of, operations, results
from .opaque import call_of


def add_traps(graph: fx.Graph) -> None:
    """Each check comes before the operation's rounding, which itself traps a float16 overflow."""
    for node in operations(graph):
        computes = node.target is not operator.getitem and not is_view(node) and not node.meta.get("keeps_layout")
        if computes and "empty" not in str(kind_of(node)) and not call_of(node) and list(results(node)):
            name = str(kind_of(node) or getattr(node.target, "__name__", node.target))
            # Several results are checked one by one, which leaves the tuning as it is without exceptions.
            items = [user for user in node.users if user.target is operator.getitem]
            for result in items or [node]:
                if any(each.is_floating_point() for each in results(result)):
                    append_call(result, _check, node.args, name, has_tag(node, torch.Tag.pointwise))


def _check(result: Any, operands: Any, name: str, pointwise: bool) -> Any:
    """Trap only what the operation itself brings about: an infinite mask may be passed along."""
    for test, cause in ((torch.isnan, "an invalid operation"), (torch.isinf, "a division by zero or an overflow")):
        for found in map(test, _floating(result)):
            if not found.any():
                continue
            for given in map(test, _floating(operands)):
                found = found & ~(given if pointwise else given.any())
            if found.any():
                raise FloatingPointTrap(f"{cause} in {name}")
    return result


def _floating(values: Any) -> list[Tensor]:
    tensors = [torch.as_tensor(each) for _, each in walk(values) if isinstance(each, (Tensor, float))]
    return [each for each in tensors if each.is_floating_point()]
