"""Speed-ups on a functional graph. They may reorder float32 sums, and change nothing else."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from ipu_core.numerics import rows
from ipu_core.numerics.layers import current_library

from .bindings import as_function
from .dropout import use_own_masks
from .early_sums import add_in_products, sum_gradients_early
from .elementwise import finish_in_layers, pool_before_relu
from .graphs import aten, held_dtype, operations, remove_dead_code, replace, shape_of
from .layout import depends_on_strides, restride_single_images, use_channels_last
from .old_torch import vmappable
from .own_layers import use_own_layers
from .row_chains import chain_row_programs
from .row_programs import use_row_programs
from .sliced_head import slice_heads

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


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
        by_rows = device.type == "cpu" and not keep_traced_layout and rows.current_matmul() == rows.OWN
        if by_rows:
            slice_heads(graph)
        sum_gradients_early(graph, sums, in_parts=by_rows)
        if by_rows:
            use_row_programs(graph)
            use_own_masks(graph)
        add_in_products(graph)
    use_channels_last(graph, keep_traced_layout)
    restride_single_images(graph)
    chain_row_programs(graph)
    for node in operations(graph):
        if vmapped:
            node.target = vmappable(node.target)
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _held)
    return as_function(graph)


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
