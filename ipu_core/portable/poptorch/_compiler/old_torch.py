"""Functions that torch 2.0 computes by reading values, written here without doing so."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F


def traceable(func: Callable[..., Any]) -> Callable[..., Any]:
    return _REWRITTEN.get(func, func)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return F.one_hot(tensor)
    return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()


def _repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **others: Any) -> Tensor:
    if not isinstance(repeats, int):
        return torch.repeat_interleave(input, *([] if repeats is None else [repeats, dim]), **others)
    input, dim = (input.flatten(), 0) if dim is None else (input, dim % input.dim())
    return torch.stack([input] * repeats, dim + 1).flatten(dim, dim + 1)


def _cross_entropy(scores: Tensor, target: Tensor, label_smoothing: float = 0.0, **settings: Any) -> Tensor:
    if not label_smoothing or target.is_floating_point():
        return F.cross_entropy(scores, target, label_smoothing=label_smoothing, **settings)
    classes = min(1, scores.dim() - 1)
    log_probabilities = scores.log_softmax(classes)
    # Every class holds the mean, so that the same labels are ignored and the same reduction is made.
    uniform = log_probabilities.mean(classes, keepdim=True).expand_as(scores)
    return F.nll_loss(torch.lerp(log_probabilities, uniform, label_smoothing), target, **settings)


_REWRITTEN: dict[Any, Callable[..., Any]] = {}
if torch.__version__.startswith("2.0."):
    _REWRITTEN = {
        F.cross_entropy: _cross_entropy,
        F.one_hot: _one_hot,
        torch.repeat_interleave: _repeat_interleave,
        Tensor.repeat_interleave: _repeat_interleave,
    }
