"""Formats that PopTorch lacks: which layer each traced operation belongs to, and what each weight is held in.

Such a model is traced with half tensors, and the scope of an operation says what format half stands for there.
PopTorch has none of this. It takes effect under `Options.Precision._emulate`.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch import Tensor, fx

from ipu_core.formats import FLOAT16, FLOAT32, Emulation, Format, LayerFormats

_WEIGHT = "_held_in"


class Scope(NamedTuple):
    module: str | None  # None outside the model.
    formats: LayerFormats


class Scopes:
    """The scopes of one trace. A backward operation has that of the forward one which it answers."""

    def __init__(self, emulation: Emulation | None = None, position: Callable[[], int] = int) -> None:
        self.current = emulation and Scope(None, emulation.default)
        self._position = position
        self._marks = {0: self.current}
        self._claimed: set[Any] = {None}

    def enter(self, scope: Scope, made: Iterable[Tensor]) -> None:
        """`made` are results of the scope that ends here."""
        if self.current:
            self.claim(made)
            self._switch(scope)

    def claim(self, made: Iterable[Tensor]) -> None:
        """Have each of autograd's new nodes behind these tensors put us back in the current scope."""
        waiting: list[Any] = [tensor.grad_fn for tensor in made] if self.current else []
        while waiting:
            node = waiting.pop()
            if node not in self._claimed:
                self._claimed.add(node)
                node.register_prehook(functools.partial(self._switch, self.current))
                waiting += [earlier for earlier, _ in node.next_functions]

    def label(self, graph: fx.Graph) -> None:
        scope = None
        for position, node in enumerate(graph.nodes if self.current else ()):
            scope = node.meta["scope"] = self._marks.get(position, scope)

    def _switch(self, scope: Scope | None, *gradients: Any) -> None:
        self.current = self._marks[self._position()] = scope


def narrow_format(node: fx.Node) -> Format:
    """What half stands for in a traced operation."""
    scope = node.meta.get("scope")
    return scope.formats.narrow if scope else FLOAT16


def hold_in(parameter: Tensor, format: Format, traced_as: torch.dtype) -> None:
    """Have updates keep a float32 parameter on the values of `format`."""
    setattr(parameter, _WEIGHT, (format, traced_as))


def weight_format(tensor: Tensor) -> Format:
    return vars(tensor).get(_WEIGHT, (FLOAT16 if tensor.dtype == torch.half else FLOAT32,))[0]


def dtype_to_trace(tensor: Tensor) -> torch.dtype:
    return vars(tensor).get(_WEIGHT, (None, tensor.dtype))[1]
