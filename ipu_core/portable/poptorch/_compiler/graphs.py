"""Small questions and edits on a graph of ATen operations."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor, fx

from ipu_core.numerics.rows import Rounding

aten = torch.ops.aten
ROUNDING = "rounding"  # In a node's meta: the function that rounds, and its `Rounding`. Other nodes may inherit it.
HAS_EFFECT = "has_effect"  # In a node's meta: it may add to an accumulator, so it is needed even if its result is not.
_Function = TypeVar("_Function", bound=Callable[..., Any])


def operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results(node: fx.Node) -> Iterator[Tensor]:
    """Stand-ins, with shapes and dtypes, for the tensors that a node gives."""
    value = node.meta.get("val")
    return (each for each in (value if isinstance(value, (list, tuple)) else [value]) if torch.is_tensor(each))


def shape_of(node: Any) -> torch.Size:
    return node.meta["val"].shape


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_half(node: Any) -> bool:
    return any(each.dtype == torch.float16 for each in results(node))


def traced_dtype(dtype: torch.dtype) -> torch.dtype:
    """The IPU computes in 32 bits. Integers are traced in 64, because torch's indexing asks for that."""
    return {torch.float64: torch.float32, torch.int32: torch.int64}.get(dtype, dtype)


def held_dtype(dtype: torch.dtype) -> torch.dtype:
    """Every floating value is held in float32: float16 on its grid, and float64 since the IPU has none."""
    return torch.float32 if dtype.is_floating_point else dtype


def kind_of(node: fx.Node) -> Any:
    """The operator, whichever its overload."""
    return getattr(node.target, "overloadpacket", None)


def schema(node: fx.Node) -> Any:
    return getattr(node.target, "_schema", None)


def is_view(node: fx.Node) -> bool:
    """Whether the result shares the memory of the first argument, which is left unchanged."""
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    if node.target is aten._unsafe_view.default:
        return True
    returns = schema(node).returns if schema(node) else []
    return any(each.alias_info and not each.alias_info.is_write for each in returns)


def is_mutation(node: fx.Node) -> bool:
    return schema(node) is not None and schema(node).is_mutable


def reader(function: _Function) -> _Function:
    """Marks a function of ours that writes to no tensor that exists already. It may draw random numbers."""
    function.is_reader = True  # type: ignore[attr-defined]
    return function


def only_reads(node: fx.Node) -> bool:
    is_aten = schema(node) is not None and schema(node).name.startswith("aten::")
    return (is_aten and not is_mutation(node)) or getattr(node.target, "is_reader", False)


def has_tag(node: fx.Node, tag: Any) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    takes_generator = schema(node) and any(each.name == "generator" for each in schema(node).arguments)
    return bool(takes_generator) or has_tag(node, torch.Tag.nondeterministic_seeded)


def rounding_of(node: fx.Node) -> Rounding | None:
    """What a node does, if it rounds a result."""
    function, rounding = node.meta.get(ROUNDING, (None, None))
    return rounding if node.target is function else None


def copy_of(graph: fx.Graph) -> fx.Graph:
    copied = fx.Graph()
    copied.output(copied.graph_copy(graph, {}))
    return copied


def append_call(node: fx.Node, function: Any, *arguments: Any) -> fx.Node:
    """Pass a node's result through a function that keeps its shape and layout, before anything uses it."""
    with node.graph.inserting_after(node):
        appended = node.graph.call_function(function)
    node.replace_all_uses_with(appended)
    appended.args = (node, *arguments)
    appended.meta.update(node.meta, keeps_layout=True, own_layout=False)
    return appended


def call_like(shape: Sequence[int], function: Any, *arguments: Any) -> fx.Node:
    """A new node, at the insertion point of its arguments' graph, that gives floats of this shape."""
    node = next(each for each in arguments if isinstance(each, fx.Node)).graph.call_function(function, arguments)
    node.meta["val"] = stand_in(shape)
    return node


def stand_in(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def without_reshapes(node: Any) -> Any:
    while node.target is aten.reshape.default:
        node = node.args[0]
    return node


def replace(node: fx.Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def remove_dead_code(graph: fx.Graph) -> None:
    # fx's own pass does not know in torch 2.0 that a mutation is a use.
    for node in reversed(operations(graph)):
        if not node.users and not is_mutation(node) and HAS_EFFECT not in node.meta:
            graph.erase_node(node)
