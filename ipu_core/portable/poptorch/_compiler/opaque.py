"""One operator that stands, in a traced graph, for whatever ATen has no operator for."""

from __future__ import annotations

import atexit
import itertools
import weakref
from typing import Any, Sequence

import torch
from torch import Tensor, fx

_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Call:
    """Knows the shapes and dtypes of its results. Whoever makes one keeps it alive until it is lowered."""

    def __init__(self, results_like: Sequence[Tensor]) -> None:
        self.results_like = [(tuple(each.shape), each.dtype) for each in results_like]
        self._number = next(_numbers)
        _calls[self._number] = self

    def record(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # With only constants for inputs, the tracer would try to run the operator.
        return list(_OPERATOR([*inputs, torch.zeros(1)], self._number))


def call_of(node: fx.Node) -> Call | None:
    return _calls[node.args[1]] if node.target is _OPERATOR else None  # type: ignore[index]


def inputs_of(node: fx.Node) -> list[fx.Node]:
    inputs: Any = node.args[0]
    return list(inputs[:-1])


def _shapes_only(inputs: list[Tensor], number: int) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in _calls[number].results_like]


_library = torch.library.Library("ipu_core", "DEF")
_library.define("opaque(Tensor[] inputs, int call) -> Tensor[]")
_library.impl("opaque", _shapes_only, "Meta")
atexit.register(_library._op_impls.clear)  # Or torch 2.0's `__del__` may fail at exit, and print a traceback.
_OPERATOR = torch.ops.ipu_core.opaque.default
