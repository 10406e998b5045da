"""Keeping an attention mask's -inf, where rounding would saturate it.

Saturated to -65504, a row that is all masked would attend evenly to every position, future ones too. In a format
of a small range, a finite mask such as -10,000 is kept as well: saturated to -6, it would hide nothing.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor, fx

from ipu_core.formats import Format

from .graphs import aten, is_view, kind_of, operations

_SOFTMAXES = ("aten._softmax", "aten._safe_softmax")  # By name, as torch 2.0 lacks the second.
_LEAST_FINITE_MASK = 4096.0
# The arguments through which a mask's -inf reaches an operation's result.
_CARRIERS = {
    **dict.fromkeys((aten.add, aten.sub, aten.maximum, aten.minimum, aten.select_scatter, aten.slice_scatter), (0, 1)),
    **dict.fromkeys((aten._to_copy, aten.baddbmm, aten.cat, aten.clone, aten.constant_pad_nd, aten.div), (0,)),
    **dict.fromkeys((aten.index, aten.masked_fill, aten.repeat, aten.stack, aten.tril, aten.triu), (0,)),
    aten.copy: (1,),
    aten.mul: (0, 1),
    aten.where: (1, 2),
}


def mask_carriers(graph: fx.Graph) -> set[fx.Node]:
    """The operations that may pass a mask on to a softmax: merging masks, adding them to scores, and scaling."""
    found: set[fx.Node] = set()
    waiting: list[Any] = [node.args[0] for node in operations(graph) if str(kind_of(node)) in _SOFTMAXES]
    while waiting:
        node = waiting.pop()
        places = (0,) if is_view(node) else _CARRIERS.get(kind_of(node), ())
        if places and node not in found:
            found.add(node)
            fx.node.map_arg([node.args[place] for place in places], waiting.append)
    return found


def mask_limit(format: Format) -> float:
    """A value from here down is taken for a mask."""
    return -_LEAST_FINITE_MASK if format.largest < _LEAST_FINITE_MASK else -math.inf


def keeping_masks(round: Callable[..., Tensor], format: Format) -> Callable[..., Tensor]:
    limit = mask_limit(format)

    def round_unmasked(value: Tensor, *settings: Any) -> Tensor:
        masked = value <= limit
        return torch.where(masked, value, round(torch.where(masked, 0.0, value), *settings))

    return round_unmasked
