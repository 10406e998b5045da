"""Tensors inside tuples, lists, named tuples, dicts and the types that have a registered parser."""

from __future__ import annotations

import abc
import copy
import functools
from typing import Any, Callable, Dict, Iterable, Iterator, Tuple

import torch
from torch import Tensor, nn

from .poptorch_core import Error

Path = Tuple[Any, ...]


class ICustomArgParser(abc.ABC):
    """Takes the tensors out of a type, and puts others in their places."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]: ...

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """A new object like the original, with the next tensors of the iterator in the order of `yieldTensors`."""


class _Parsers(Dict[type, ICustomArgParser]):
    """A subclass without a parser of its own has that of its nearest base."""

    def __contains__(self, kind: Any) -> bool:
        return not self.keys().isdisjoint(kind.__mro__)

    def __missing__(self, kind: type) -> ICustomArgParser:
        for base in kind.__mro__[1:]:
            if base in self:
                return self[base]
        raise KeyError(kind)


parsers = _Parsers()


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Let inputs and outputs hold tensors in objects of this type. None removes the type's parser."""
    if arg_parser is None:
        parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"arg_parser must inherit from ICustomArgParser, and be an instance, but is {arg_parser!r}.")


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every container and leaf with the keys that lead to it, parents first."""
    yield path, value
    if parsers and type(value) in parsers:
        yield from (((*path, key), each) for key, each in enumerate(parsers[type(value)].yieldTensors(value)))
    elif isinstance(value, (dict, list, tuple)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(child, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(value) if isinstance(leaf, Tensor)]


def refuse_hidden_tensors(value: Any, what: str) -> None:
    """Tensors inside any other kind of object would be taken for constants."""
    for _, leaf in walk(value):
        is_opaque = not isinstance(leaf, (Tensor, nn.Module, dict, list, tuple)) and type(leaf) not in parsers
        if is_opaque and tensors_in(getattr(leaf, "__dict__", None)):
            raise Error(
                f"{what} has tensors inside a {type(leaf).__name__}. "
                "Use a tuple, a list or a dict, or registerCustomArgParser()."
            )


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure with each tensor replaced, in the order of `walk`."""
    if isinstance(value, Tensor):
        return function(value)
    if parsers and type(value) in parsers:
        parser = parsers[type(value)]
        return parser.reconstruct(value, iter([function(each) for each in parser.yieldTensors(value)]))
    if isinstance(value, (dict, list, tuple)):
        return map_children(functools.partial(map_tensors, function), value)
    return value


def map_children(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A mapping, list or tuple of `first`'s type. `function` gets each child, and the same child of the `others`."""
    if isinstance(first, (list, tuple)):
        children = list(map(function, first, *others))
        return type(first)(*children) if hasattr(first, "_fields") else type(first)(children)
    mapped = copy.copy(first)  # Subclasses have constructors of their own.
    for key, child in first.items():
        mapped[key] = function(child, *(each[key] for each in others))
    return mapped


def skeleton(value: Any) -> Any:
    """The structure alone, for `fill`. Its tensors keep their shapes, which a custom type may check."""
    return map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), value)


def fill(structure: Any, tensors: list[Tensor]) -> Any:
    """`structure` with `tensors` in the places of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), structure)
