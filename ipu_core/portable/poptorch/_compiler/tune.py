"""Speed-ups on a functional graph. They may reorder float32 sums, and change nothing else."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from ipu_core.numerics.layers import current_library

from .early_sums import sum_gradients_early
from .elementwise import finish_in_layers, pool_before_relu
from .graphs import (
    aten,
    copy_of,
    has_tag,
    held_dtype,
    is_view,
    kind_of,
    operations,
    remove_dead_code,
    replace,
    shape_of,
)
from .own_layers import use_own_layers

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)

# These accept any layout and pass it on, as do views and element-wise operations.
_KEEP_LAYOUT = {
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._to_copy,
    aten.avg_pool2d,
    aten.avg_pool2d_backward,
    aten.cat,
    aten.clone,
    aten.constant_pad_nd,
    aten.convolution,
    aten.convolution_backward,
    aten.max_pool2d_with_indices,
    aten.max_pool2d_with_indices_backward,
    aten.mean,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.sum,
    aten.threshold_backward,
}
# These accept any layout and give a contiguous result.
_END_LAYOUT = {aten.addmm, aten.bmm, aten.mm}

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


def depends_on_strides(graph: fx.Graph) -> bool:
    """Whether the graph addresses memory directly, so that its layout must stay as traced."""
    return any("as_strided" in str(node.target) for node in operations(graph))


def tune(
    graph: fx.Graph, device: torch.device, vmapped: bool, sums: Sequence[Tensor | None] = ()
) -> Callable[..., list[Tensor]]:
    """Rewrite `graph` in place, and return it as a function for `device`."""
    _simplify_views(graph)
    keep_traced_layout = depends_on_strides(graph)
    if not keep_traced_layout:
        pool_before_relu(graph)
        library = current_library() if device.type == "cpu" and not vmapped else None
        if library:
            use_own_layers(graph, library)
            finish_in_layers(graph)
    if not vmapped:
        sum_gradients_early(graph, sums)
    _use_channels_last(graph, keep_traced_layout)
    for node in operations(graph):
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _held)
    return _as_function(graph)


def _held(argument: Any) -> Any:
    return held_dtype(argument) if isinstance(argument, torch.dtype) else argument


def _simplify_views(graph: fx.Graph) -> None:
    for node in operations(graph):
        source: Any = node.args[0] if node.args else None
        if node.target in (aten.detach.default, aten.alias.default):
            replace(node, source)
        elif node.target is aten.t.default and source.target is aten.t.default:
            replace(node, source.args[0])
        elif node.target in _RESHAPES:
            # `reshape` is the same view where one is possible, and a copy where a new layout forbids it.
            node.target = aten.reshape.default
            if source.target is aten.reshape.default:
                node.update_arg(0, source.args[0])
        if node.target in (aten.reshape.default, aten.expand.default) and shape_of(node) == shape_of(node.args[0]):
            replace(node, node.args[0])
    remove_dead_code(graph)


def channels_last(images: Tensor) -> Tensor:
    """`contiguous(memory_format=channels_last)`, spelt so that vmap takes it and one channel is restrided too."""
    if images.stride(1) == 1:
        return images
    pixels = images.permute(0, 2, 3, 1)
    return pixels.reshape(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _use_channels_last(graph: fx.Graph, keep_traced_layout: bool) -> None:
    """Feed 2-D convolutions channels-last, and restore the traced layout for any operator that may need it."""
    converted: dict[fx.Node, fx.Node] = {}
    relaid: set[fx.Node] = set()
    for node in operations(graph):
        kind = kind_of(node)
        image_argument = {aten.convolution: 0, aten.convolution_backward: 1}.get(kind)
        if node.meta.get("own_layout"):
            relaid.add(node)
            continue
        if image_argument is not None and not keep_traced_layout and len(shape_of(node.args[image_argument])) == 4:
            images: Any = node.args[image_argument]
            if images not in converted:
                with graph.inserting_before(node):
                    converted[images] = graph.call_function(channels_last, (images,))
            node.update_arg(image_argument, converted[images])
            relaid.add(node)
            continue
        sources = [source for source in node.all_input_nodes if source in relaid]
        if not sources or kind in _END_LAYOUT:
            continue
        if node.target is operator.getitem or (_takes_any_layout(node) and not keep_traced_layout):
            relaid.add(node)
            continue
        for source in sources:
            if torch.is_tensor(source.meta["val"]) and source.meta["val"].is_contiguous():
                with graph.inserting_before(node):
                    node.replace_input_with(source, graph.call_method("contiguous", (source,)))
            else:
                relaid.add(node)


def _takes_any_layout(node: fx.Node) -> bool:
    known = kind_of(node) in _KEEP_LAYOUT or node.meta.get("keeps_layout", False)
    return known or is_view(node) or has_tag(node, torch.Tag.pointwise)


def _as_function(graph: fx.Graph) -> Callable[..., list[Tensor]]:
    bound = copy_of(graph)
    targets: dict[Any, Any] = {}
    for node in operations(bound):
        node.target = targets.setdefault(node.target, node.target)  # torch 2.0 needs equal methods to be identical.
        if node.target in _BINDINGS and isinstance(node.args[0], fx.Node):
            node.target = _BINDINGS[node.target]
        elif node.target is aten._to_copy.default and list(node.kwargs) == ["dtype"]:
            node.op, node.target, node.kwargs = "call_method", "to", {**node.kwargs, "copy": True}
    return fx.GraphModule({}, bound).forward
