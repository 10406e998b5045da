"""Putting our C++ layers in place of torch's, where they suit the shapes."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

from torch import fx

from ipu_core.numerics.layers import BatchNorm, Convolution, Library, MaxPool

from .graphs import aten, operations, remove_dead_code, shape_of, sole_user

FINISHES = "finishes"  # In a node's meta: it takes `addend`, `gate` and `relu`.
_POOL_DEFAULTS: list[Any] = [[], [0], [1], False]


def use_own_layers(graph: fx.Graph, library: Library) -> None:
    for node in operations(graph):
        rewrite = _REWRITES.get(node.target)
        if rewrite and _takes_only_floats(node) and not node.kwargs:
            with graph.inserting_before(node):
                rewrite(node, library)
    remove_dead_code(graph)


def _takes_only_floats(node: fx.Node) -> bool:
    """Tracing lets an integer weight pass, and the kernels would read it as floats."""
    return all(source.meta["val"].is_floating_point() for source in node.all_input_nodes)


def _call(graph: fx.Graph, function: Callable[..., Any], *arguments: Any, finishes: bool = False) -> fx.Node:
    node = graph.call_function(function, arguments)
    node.meta.update({"own_layout": True, FINISHES: finishes})
    return node


def _item(source: fx.Node, index: int) -> fx.Node:
    node = source.graph.call_function(operator.getitem, (source, index))
    node.meta["val"] = None
    return node


def _substitute(old: fx.Node, new: fx.Node) -> None:
    new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new)


def _results(node: fx.Node) -> dict[int, fx.Node]:
    """The results of a node that are used, by place. It is empty if anything takes them all at once."""
    if any(user.target is not operator.getitem for user in node.users):
        return {}
    found: dict[Any, fx.Node] = {}
    for user in list(node.users):
        if found.setdefault(user.args[1], user) is not user:
            user.replace_all_uses_with(found[user.args[1]])
    return found


def _pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]


def _zeros_added(node: Any) -> list[int] | None:
    """What a node pads with zeros, or crops if negative: top, bottom, left and right."""
    if node is None or node.target is not aten.constant_pad_nd.default or any(node.args[2:]) or node.kwargs:
        return None
    return [*node.args[1][2:], *node.args[1][:2]] if len(node.args[1]) == 4 else None


def _convolution(library: Library, images: Any, weight: Any, settings: Any, extra: Sequence[int]) -> Convolution:
    stride, padding, dilation = map(_pair, settings[:3])
    zeros = [[each + more for more in extra[2 * d : 2 * d + 2]] for d, each in enumerate(padding)]
    return Convolution(library, shape_of(images), shape_of(weight), stride, zeros, dilation)


def _suits_convolution(images: Any, weight: Any, settings: Any) -> bool:
    _, padding, _, transposed, _, groups = settings
    return not transposed and groups == 1 and Convolution.suits(shape_of(images), shape_of(weight), _pair(padding))


def _unpadded(images: Any) -> tuple[Any, list[int]]:
    """The kernels pad as they read, so padding need not be a pass of its own."""
    extra = _zeros_added(images)
    return (images.args[0], extra) if extra and min(extra) >= 0 else (images, [0] * 4)


def _convolve(node: Any, library: Library) -> None:
    images, weight, bias, *settings = node.args
    if _suits_convolution(images, weight, settings):
        images, extra = _unpadded(images)
        layer = _convolution(library, images, weight, settings, extra)
        _substitute(node, _call(node.graph, layer.convolve, images, weight, bias, finishes=True))


def _convolution_gradients(node: Any, library: Library) -> None:
    gradient, padded, weight, _, *settings, wanted = node.args
    results = _results(node)
    if not results or not _suits_convolution(padded, weight, settings):
        return
    images, extra = _unpadded(padded)
    layer = _convolution(library, images, weight, settings, extra)
    gradients = _call(node.graph, layer.weight_gradients, gradient, images)
    for place in sorted(results.keys() - {0}):
        _substitute(results[place], _item(gradients, place - 1))
    node.update_arg(len(node.args) - 1, [wanted[0], False, False])
    if 0 in results and layer.has_input_gradient:
        result: Any = sole_user(results[0])
        if _zeros_added(result) != [-each for each in extra]:  # Something needs the gradient before it is cropped.
            result, layer = results[0], _convolution(library, padded, weight, settings, [0] * 4)
        _substitute(result, _call(node.graph, layer.input_gradient, gradient, weight, finishes=True))


def _batch_norm(node: Any, library: Library) -> None:
    images, weight, bias, running_mean, running_variance, training, momentum, eps = node.args
    results = _results(node)
    if not (results and training and weight and bias and BatchNorm.suits(shape_of(images))):
        return
    layer = BatchNorm(library, shape_of(images))
    statistics = _call(node.graph, layer.statistics, images, running_mean, running_variance, momentum, eps)
    new = [_item(statistics, place) for place in range(4)]
    new.insert(0, _call(node.graph, layer.normalise, images, weight, bias, *new[:2], finishes=True))
    for place, result in results.items():
        _substitute(result, new[place])


def _batch_norm_gradients(node: Any, library: Library) -> None:
    gradient, images, weight, _, _, mean, inverse_deviation, training, _, _ = node.args
    results = _results(node)
    if not (results and training and weight and BatchNorm.suits(shape_of(images))):
        return
    layer = BatchNorm(library, shape_of(images))
    gradients = _call(node.graph, layer.weight_gradients, gradient, images, mean, inverse_deviation)
    operands = (gradient, images, weight, gradients, mean, inverse_deviation)
    new = [_call(node.graph, layer.input_gradient, *operands, finishes=True), *(_item(gradients, i) for i in (0, 1))]
    for place, result in results.items():
        _substitute(result, new[place])


def _max_pool(node: Any, library: Library) -> None:
    arguments: list[Any] = list(node.args) + _POOL_DEFAULTS[len(node.args) - 2 :]
    images, window, stride, padding, dilation, ceil_mode = arguments
    results = _results(node)
    backwards = list(results[1].users) if 1 in results else []
    plain = not any(padding) and max(dilation) == 1 and not ceil_mode and MaxPool.suits(shape_of(images))
    # Our indices count within a window, so nothing else may read them.
    private = all(each.target is aten.max_pool2d_with_indices_backward.default for each in backwards)
    if not (0 in results and plain and private):
        return
    layer = MaxPool(library, shape_of(images), _pair(window), _pair(stride or window))
    pooled = _call(node.graph, layer.pool, images)
    _substitute(results[0], _item(pooled, 0))
    choices = _item(pooled, 1)
    for backward in backwards:
        with node.graph.inserting_before(backward):
            _substitute(backward, _call(node.graph, layer.input_gradient, backward.args[0], choices))


_REWRITES: dict[Any, Callable[[Any, Library], None]] = {
    aten.convolution.default: _convolve,
    aten.convolution_backward.default: _convolution_gradients,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_gradients,
    aten.max_pool2d_with_indices.default: _max_pool,
}
