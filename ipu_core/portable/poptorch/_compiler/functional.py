"""Taking in-place operations out of a traced graph, so that later passes may reorder memory freely."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode, make_fx

from .._stages.parts import PART
from .graphs import aten, is_mutation, operations, placeholders, replace


def lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that `forward` closed over into last inputs, and return their values as of now."""
    graph = module.graph
    constants = []
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        constants.append(getattr(module, node.target).detach().clone(memory_format=torch.contiguous_format))
        with graph.inserting_after(placeholders(graph)[-1]):
            lifted = graph.placeholder(f"constant_{len(constants)}")
        lifted.meta["val"] = constants[-1]
        replace(node, lifted)
        for user in lifted.users:
            if user.target is aten.lift_fresh_copy.default:  # Which is only for constants.
                user.target = aten.clone.default
    return constants


def make_functional(graph: fx.Graph, inputs: list[Tensor], fake_mode: FakeTensorMode) -> fx.Graph:
    graph.set_codegen(fx.graph.CodeGen())  # Plain positional inputs, and a plain list of results.
    for node in operations(graph):
        # This operator updates its running statistics without declaring it. Its twin declares it.
        if node.target is aten.native_batch_norm.default and node.args[3] is not None and node.args[5]:
            node.target = aten._native_batch_norm_legit.default
    if not any(is_mutation(node) for node in operations(graph)):
        return graph
    run = _KeepingLabels(fx.GraphModule({}, graph)).run
    with torch.no_grad(), fake_mode:
        functional = make_fx(torch.func.functionalize(lambda *args: run(*args)))(*inputs).graph
    functional.set_codegen(fx.graph.CodeGen())
    return functional


class _KeepingLabels(fx.Interpreter):
    """Gives each node that is traced anew the scope and the part of the node that it comes from."""

    def run_node(self, n: fx.Node) -> Any:
        labels = {key: n.meta[key] for key in ("scope", PART) if key in n.meta}
        if not labels:
            return super().run_node(n)
        mode: Any = get_innermost_proxy_mode()
        nodes = mode.tracer.graph.nodes
        before = len(nodes)
        result = super().run_node(n)
        for made in itertools.islice(reversed(nodes), len(nodes) - before):
            made.meta.update(labels)
        return result


def mutated_inputs(graph: fx.Graph) -> list[int]:
    written = {node.args[0] for node in operations(graph) if is_mutation(node)}
    return [index for index, node in enumerate(placeholders(graph)) if node in written]
