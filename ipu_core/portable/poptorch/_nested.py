"""Tensors inside tuples, lists, named tuples and dicts."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator, Tuple

from torch import Tensor, nn

from .poptorch_core import Error

Path = Tuple[Any, ...]


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every container and leaf with the keys that lead to it, parents first."""
    yield path, value
    if isinstance(value, (dict, list, tuple)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(child, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(value) if isinstance(leaf, Tensor)]


def refuse_hidden_tensors(value: Any, what: str) -> None:
    """Tensors inside any other kind of object would be taken for constants."""
    for _, leaf in walk(value):
        is_opaque = not isinstance(leaf, (Tensor, nn.Module, dict, list, tuple))
        if is_opaque and tensors_in(getattr(leaf, "__dict__", None)):
            raise Error(f"{what} has tensors inside a {type(leaf).__name__}. Use a tuple, a list or a dict.")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure with each tensor replaced, in the order of `walk`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        mapped = copy.copy(value)  # Subclasses have constructors of their own.
        for key, child in value.items():
            mapped[key] = map_tensors(function, child)
        return mapped
    if isinstance(value, (list, tuple)):
        children = [map_tensors(function, child) for child in value]
        return type(value)(*children) if hasattr(value, "_fields") else type(value)(children)
    return value


def fill(structure: Any, tensors: list[Tensor]) -> Any:
    """`structure` with `tensors` in the places of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), structure)
