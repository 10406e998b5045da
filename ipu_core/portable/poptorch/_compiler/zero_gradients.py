"""Real zeros for the gradients, such as `sgn`'s, that autograd makes without memory.

Fake tensors lose the device of those, and our kernels cannot read them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

from .graphs import aten, is_view, kind_of, operations

_IS_ZERO = "is_zero"


def _real_zeros(*arguments: Any, **settings: Any) -> Tensor:
    zeros, mode = torch.zeros(*arguments, **settings), get_innermost_proxy_mode()
    next(iter(reversed(mode.tracer.graph.nodes))).meta[_IS_ZERO] = True  # type: ignore[union-attr]
    return zeros


DECOMPOSITIONS = {aten._efficientzerotensor.default: _real_zeros}


def keep_zero(graph: fx.Graph) -> None:
    """As in torch, such a gradient stays zero when it is multiplied by infinity, or divided by zero."""
    zeros = {node for node in graph.nodes if _IS_ZERO in node.meta}
    for node in operations(graph) if zeros else ():
        factors = node.args[: 2 if kind_of(node) is aten.mul else 1]
        if not any(isinstance(each, fx.Node) and each in zeros for each in factors):
            continue
        if kind_of(node) in (aten.mul, aten.div):
            like = node.meta["val"]
            node.target, node.args = aten.zeros.default, (list(like.shape),)
            node.kwargs = {"dtype": like.dtype, "device": like.device}
        if node.target is aten.zeros.default or is_view(node):
            zeros.add(node)
