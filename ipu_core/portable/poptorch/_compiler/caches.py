"""Hugging Face's attention caches, which its decoders return by default, as containers of tensors."""

from __future__ import annotations

import copy
import sys
from typing import Any, Callable, Iterator

from torch import Tensor

from .._nested import ICustomArgParser, map_tensors, parsers, walk


def register_cache_parsers(output: Any) -> None:
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    for kind in {type(value) for _, value in walk(output) if isinstance(value, cache_class)}:
        parsers.setdefault(kind, _CacheParser())


class _CacheParser(ICustomArgParser):
    def yieldTensors(self, struct: Any) -> list[Tensor]:
        found: list[Tensor] = []
        _mapped(lambda tensor: found.append(tensor), struct)
        return found

    def reconstruct(self, structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        return _mapped(lambda _: next(tensor_iterator), structure)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_mapped(function, child) for child in value]
    if isinstance(value, type) or not any(
        kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__
    ):
        return map_tensors(function, value)
    mapped = copy.copy(value)
    vars(mapped).update({name: _mapped(function, child) for name, child in vars(value).items()})
    return mapped
