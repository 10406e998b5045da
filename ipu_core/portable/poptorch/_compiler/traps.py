"""Floating-point exceptions: a check after each operation, where the chip would halt."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from .._nested import walk
from ..poptorch_core import FloatingPointTrap
from .graphs import is_view, kind_of, operations, results
from .opaque import call_of

_HALF_OVERFLOW = 65520.0  # The least magnitude that rounds to infinity.


def add_traps(graph: fx.Graph) -> None:
    """Runs after rounding is added, and puts each check between an operation and its rounding."""
    for node in operations(graph):
        dtypes = [each.dtype for each in results(node)]
        computes = node.target is not operator.getitem and not is_view(node) and not node.meta.get("keeps_layout")
        if not computes or "empty" in str(kind_of(node)) or call_of(node) or not dtypes:
            continue
        name = str(kind_of(node) or getattr(node.target, "__name__", node.target))
        with graph.inserting_after(node):
            checked = graph.call_function(_check)
        node.replace_all_uses_with(checked)
        checked.args = (node, node.args, name, torch.float16 in dtypes)
        checked.meta.update(node.meta, keeps_layout=True, own_layout=False)


def _check(result: Any, operands: Any, name: str, is_half: bool) -> Any:
    values = [each for _, each in walk(result) if isinstance(each, Tensor) and each.is_floating_point()]
    if not values:
        return result
    # Only what the operation itself brings about: an infinite mask may be passed along.
    if _any(values, math.isnan) and not _any(operands, math.isnan):
        raise FloatingPointTrap(f"an invalid operation in {name}")
    if _any(values, math.isinf) and not _any(operands, math.isinf):
        raise FloatingPointTrap(f"a division by zero or an overflow in {name}")
    if is_half and any((each.nan_to_num(0, 0, 0).abs() >= _HALF_OVERFLOW).any() for each in values):
        raise FloatingPointTrap(f"a float16 overflow in {name}")
    return result


def _any(values: Any, test: Any) -> bool:
    return any(
        bool(getattr(each, test.__name__)().any()) if isinstance(each, Tensor) else test(each)
        for _, each in walk(values)
        if isinstance(each, (Tensor, float))
    )
