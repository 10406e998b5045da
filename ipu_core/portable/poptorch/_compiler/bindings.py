"""A graph as a Python function, with the least cost for each call."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, fx

from .graphs import aten, copy_of, operations

# Python's own bindings parse their arguments several times faster than `torch.ops` does.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten._log_softmax.default: torch._log_softmax,
    aten._log_softmax_backward_data.default: torch._log_softmax_backward_data,
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.argmax.default: torch.argmax,
    aten.bmm.default: torch.bmm,
    aten.clone.default: torch.clone,
    aten.convolution.default: torch.convolution,
    aten.copy_.default: Tensor.copy_,
    aten.eq.Tensor: torch.eq,
    aten.mean.default: torch.mean,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.permute.default: torch.permute,
    aten.relu.default: torch.relu,
    aten.reshape.default: torch.reshape,
    aten.sub.Tensor: torch.sub,
    aten.sum.dim_IntList: torch.sum,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
}


def as_function(graph: fx.Graph) -> Callable[..., list[Tensor]]:
    bound = copy_of(graph)
    targets: dict[Any, Any] = {}
    for node in operations(bound):
        node.target = targets.setdefault(node.target, node.target)  # torch 2.0 needs equal methods to be identical.
        if node.target in _BINDINGS and isinstance(node.args[0], fx.Node):
            node.target = _BINDINGS[node.target]
        elif node.target is aten._to_copy.default and list(node.kwargs) == ["dtype"]:
            node.op, node.target, node.kwargs = "call_method", "to", {**node.kwargs, "copy": True}
    return fx.GraphModule({}, bound).forward
