"""Keeping images channels-last from one convolution to the next."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from .graphs import aten, has_tag, is_view, kind_of, operations, shape_of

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


def depends_on_strides(graph: fx.Graph) -> bool:
    """Whether the graph addresses memory directly, so that its layout must stay as traced."""
    return any("as_strided" in str(node.target) for node in operations(graph))


def channels_last(images: Tensor) -> Tensor:
    """`contiguous(memory_format=channels_last)`, spelt so that vmap takes it and one channel is restrided too."""
    if images.stride(1) == 1:
        return images
    pixels = images.permute(0, 2, 3, 1)
    return pixels.reshape(-1).view(pixels.shape).permute(0, 3, 1, 2)


def use_channels_last(graph: fx.Graph, keep_traced_layout: bool) -> None:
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


def restride_single_images(graph: fx.Graph) -> None:
    """Torch's CPU kernel gives batch norm a wrong gradient for one channels-last image with an unusual batch stride.

    It takes that image for a contiguous one. Instance norm is a batch norm of one image, whatever the micro batch.
    """
    for node in operations(graph):
        if node.target is aten.native_batch_norm_backward.default:
            for place, images in enumerate(node.args[:2]):
                with graph.inserting_before(node):
                    node.update_arg(place, graph.call_function(_with_usual_batch_stride, (images,)))


def _with_usual_batch_stride(images: Tensor) -> Tensor:
    if len(images) > 1 or images.is_contiguous():
        return images
    pixels = images.movedim(1, -1)
    return pixels.view(-1).view(pixels.shape).movedim(-1, 1) if pixels.is_contiguous() else images


def _takes_any_layout(node: fx.Node) -> bool:
    known = kind_of(node) in _KEEP_LAYOUT or node.meta.get("keeps_layout", False)
    return known or is_view(node) or has_tag(node, torch.Tag.pointwise)
