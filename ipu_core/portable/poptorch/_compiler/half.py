"""Holding half values in float32, with a rounding after each operation that can leave their format's grid.

CPUs are slow at real float16, and it has neither saturation nor stochastic rounding. Nodes keep their true
dtypes in `meta["val"]`. Half is float16, unless a node's scope has it stand for another format.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable

import torch
from torch import Tensor, fx

from ipu_core.formats import FLOAT16, Format
from ipu_core.numerics import round_

from .._runtime.arithmetic import Arithmetic
from .._scopes import narrow_format
from ..poptorch_core import Error
from . import loops, masks, partials
from .graphs import ROUNDING, append_call, aten, is_half, is_view, kind_of, operations, replace, results
from .opaque import call_of

# Given half operands, these only move, choose or negate values.
_EXACT = {
    aten.abs, aten.amax, aten.amin, aten.bernoulli, aten.cat, aten.clone, aten.constant_pad_nd,
    aten.diagonal_scatter, aten.embedding, aten.empty, aten.empty_like, aten.empty_strided, aten.fill, aten.flip,
    aten.full, aten.full_like, aten.gather, aten.index, aten.index_select, aten.masked_fill,
    aten.max, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.maximum, aten.min, aten.minimum,
    aten.neg, aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros, aten.ones,
    aten.ones_like, aten.relu, aten.repeat, aten.roll, aten.scalar_tensor, aten.select_backward,
    aten.select_scatter, aten.slice_backward, aten.slice_scatter, aten.sort, aten.stack, aten.threshold_backward,
    aten.topk, aten.tril, aten.triu, aten.where, aten.zero, aten.zeros, aten.zeros_like,
}  # fmt: skip
# Of those, these also take values from integer operands.
_PROMOTING = {aten.cat, aten.maximum, aten.minimum, aten.stack, aten.where}
# Where a number is written or compared with, it is first cast on the host, to nearest.
_COMPARISONS = (aten.eq, aten.ge, aten.gt, aten.le, aten.lt, aten.ne)
_SCALAR_ARGUMENT = {
    **dict.fromkeys(_COMPARISONS, 1),
    aten.constant_pad_nd: 2,
    aten.fill: 1,
    aten.full: 1,
    aten.full_like: 1,
    aten.masked_fill: 2,
    aten.new_full: 2,
    aten.scalar_tensor: 0,
}
_COPY_SOURCE = {aten._to_copy: 0, aten.copy: 1, aten.copy_: 1}
# The chip's transcendental instructions are believed not to round stochastically.
_ALWAYS_NEAREST = {aten.exp, aten.exp2, aten.log, aten.log2, aten.sigmoid, aten.tanh}
# Their second and third results are statistics for the backward pass, which stay in float32.
_KEEP_STATISTICS = {
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.native_batch_norm,
    aten.native_group_norm,
    aten.native_layer_norm,
    aten.nll_loss2d_forward,
    aten.nll_loss_forward,
}


def add_rounding(graph: fx.Graph, arithmetic: Arithmetic, gradients: set[fx.Node], half_partials: set[Any]) -> None:
    """A node's site is its place in the graph as traced, so no later tuning changes its random bits."""
    nodes = operations(graph)
    inexact = {node for node in nodes if _needs_rounding(node)}
    carriers = masks.mask_carriers(graph)
    rounding_to = functools.lru_cache(maxsize=None)(functools.partial(_rounding, arithmetic))
    for node in nodes:
        _check_bit_view(node)
        _cast_scalar(node, makes_mask=node in carriers or not carriers.isdisjoint(node.users))
    for site, node in enumerate(nodes):
        node.meta["site"] = site
        kind, format = kind_of(node), narrow_format(node)
        name = str(kind_of(node.args[0] if node.target is operator.getitem else node) or "a custom op")  # type: ignore[arg-type]
        is_gradient = node in gradients
        keeps_masks = node in carriers
        rounding = rounding_to(format, keeps_masks)
        if kind in half_partials and is_half(node) and format == FLOAT16:
            partials.use_half_partials(node, arithmetic, rounding, site, is_gradient)
            inexact -= {node, *(user for user in node.users if user.target is operator.getitem)}
        if node in inexact:
            if kind in (aten.rand, aten.rand_like):
                node = append_call(node, torch.clamp_max, 1 - max(format.least, 2.0 ** -(format.mantissa_bits + 1)))
            rounded = append_call(node, rounding, site, is_gradient, kind in _ALWAYS_NEAREST, name)
            if not arithmetic.traps:
                described = arithmetic.rounding(site, is_gradient, kind in _ALWAYS_NEAREST, format)
                limit = masks.mask_limit(format) if keeps_masks else None
                rounded.meta[ROUNDING] = rounding, described._replace(kept_from=limit)
        elif kind is aten._to_copy and _only_widens(node):
            replace(node, node.args[0])


def _rounding(arithmetic: Arithmetic, format: Format, keeps_masks: bool) -> Callable[..., Tensor]:
    def round_result(value: Tensor, site: int, is_gradient: bool, nearest: bool, name: str) -> Tensor:
        return arithmetic.round(value, site, is_gradient, nearest, name, format)

    return masks.keeping_masks(round_result, format) if keeps_masks else round_result


def _needs_rounding(node: fx.Node) -> bool:
    if not (torch.is_tensor(node.meta.get("val")) and is_half(node)) or is_view(node):
        return False
    if node.target is not operator.getitem:
        return not _is_exact(node)
    parent: Any = node.args[0]
    if kind_of(parent) in _KEEP_STATISTICS and node.args[1] in (1, 2):
        return False
    return not _is_exact(parent) and not loops.is_mark(call_of(parent))


def _is_exact(node: fx.Node) -> bool:
    kind = kind_of(node)
    if kind in _COPY_SOURCE:
        return is_half(node.args[_COPY_SOURCE[kind]])
    if kind is aten.max_pool2d_with_indices_backward:
        arguments: Any = node.args
        window, stride, _, dilation = arguments[2:6]
        return max(window) <= min(stride or window) and max(dilation) == 1  # No overlap, so nothing is summed.
    dtypes = {each.dtype for source in node.all_input_nodes for each in results(source)} - {torch.half, torch.bool}
    return kind in _EXACT and not any(dtype.is_floating_point or kind in _PROMOTING for dtype in dtypes)


def _check_bit_view(node: fx.Node) -> None:
    if node.target is aten.view.dtype and (is_half(node) or is_half(node.args[0])):
        raise Error("The portable PopTorch cannot reinterpret the bits of a float16 tensor.")


def _cast_scalar(node: fx.Node, makes_mask: bool) -> None:
    position = _SCALAR_ARGUMENT.get(kind_of(node), len(node.args))
    value = node.args[position] if position < len(node.args) else None
    if isinstance(value, (int, float)) and is_half(node.args[0] if kind_of(node) in _COMPARISONS else node):
        format = narrow_format(node)
        if math.isfinite(value) and not (makes_mask and value <= masks.mask_limit(format)):
            node.update_arg(position, round_(torch.tensor(float(value), dtype=torch.float32), format).item())


def _only_widens(node: fx.Node) -> bool:
    """Whether a cast from half to float32 can be left out. An input may yet be overwritten, so is copied."""
    source: Any = node.args[0]
    widens = is_half(source) and node.meta["val"].dtype == torch.float32 and "memory_format" not in node.kwargs
    while is_view(source):
        source = source.args[0]
    return widens and source.op != "placeholder"
