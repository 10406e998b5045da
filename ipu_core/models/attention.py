"""Adjusting the torch calls of a `transformers` model as they are made, so that no architecture needs a wrapper."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Graphcore's value. Its exponential is 0 in any format, and a score can be added to it without overflow.
MASKED = -10_000.0
_LIBRARY_MASKS = (torch.finfo(torch.float16).min, torch.finfo(torch.float32).min)
_CLAMPS = {torch.clamp, torch.clamp_min, Tensor.clamp, Tensor.clamp_, Tensor.clamp_min}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
_PRODUCTS = {torch.addmm, torch.baddbmm, torch.bmm, torch.matmul, Tensor.baddbmm, Tensor.matmul, Tensor.__matmul__}


class Adjusted(TorchFunctionMode):
    """`hidden`, of shape (rows, 1, length, length), says which keys each query may not see beyond the model's mask."""

    def __init__(self, config: Any, hidden: Tensor | None = None) -> None:
        super().__init__()
        self.attentions = 0  # How many have been given `hidden`.
        self._hidden = hidden
        rates = [value for name, value in vars(config).items() if name.endswith("layerdrop")]
        self._keeps_layers = bool(rates) and not any(rates)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.rand and self._keeps_layers and args == ([],):
            return 1.0  # LayerDrop would branch on this draw, even at a rate of 0.
        if func in _PRODUCTS:
            args = _in_narrowest(args)
        elif func in _SOFTMAXES and self._hidden is not None:
            args = (self._hide(args[0], self._hidden), *args[1:])
        elif func not in _CLAMPS:
            args, kwargs = tuple(map(_safe, args)), {name: _safe(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def _hide(self, scores: Tensor, hidden: Tensor) -> Tensor:
        if scores.dim() != 4 or scores.shape[2:] != hidden.shape[2:]:
            return scores
        self.attentions += 1
        return scores.masked_fill(hidden, MASKED)


def _safe(value: Any) -> Any:
    """The library masks with the format's least number, which overflows as soon as a score is added to it."""
    return MASKED if type(value) is float and value in _LIBRARY_MASKS else value


def _in_narrowest(args: Any) -> Any:
    """With float32 weights and float16 compute, PopTorch would promote a bare product, such as GPT-2's projections."""
    dtypes = {each.dtype for each in args if isinstance(each, Tensor)}
    if len(dtypes) < 2 or not all(each.is_floating_point for each in dtypes):
        return args
    narrowest = min(dtypes, key=lambda each: torch.finfo(each).bits)
    return [each.to(narrowest) if isinstance(each, Tensor) else each for each in args]
