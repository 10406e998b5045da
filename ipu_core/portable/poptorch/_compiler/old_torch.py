"""Functions that torch 2.0 cannot trace or vmap properly, mostly because it reads values, written so that it can."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for these reductions.


def vmappable(operation: Any) -> Any:
    return _UNDER_VMAP.get(operation, operation)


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


def _multinomial(input: Tensor, num_samples: int, replacement: bool = False, **others: Any) -> Tensor:
    """Each class waits an exponential time at the rate of its weight, and the first to finish are drawn."""
    weights = input.float().unsqueeze(-2).repeat(*[1] * (input.dim() - 1), num_samples if replacement else 1, 1)
    speeds = weights / torch.empty_like(weights).exponential_(**others)
    return speeds.argmax(-1) if replacement else speeds.squeeze(-2).topk(num_samples).indices


def _rrelu(input: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
    """Torch's own draws from the host's generator to find the result's shape."""
    if not training:
        return F.leaky_relu(input, (lower + upper) / 2, inplace)
    slopes = torch.empty_like(input).uniform_(lower, upper).masked_fill(input > 0, 1)
    return input.mul_(slopes) if inplace else input * slopes


def _embedding(*args: Any, sparse: bool = False, **kwargs: Any) -> Tensor:
    """Sparse gradients have the same values as dense ones, which are all that the accumulators take."""
    return F.embedding(*args, **kwargs)


def _nll_loss(scores: Tensor, target: Tensor, weight: None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    """Torch's rule for vmap takes a negative `ignore_index` for a class. PopTorch has no class weights."""
    classes, counted = min(1, scores.dim() - 1), target != ignored
    losses = torch.where(counted, -scores.gather(classes, (target * counted).unsqueeze(classes)).squeeze(classes), 0.0)
    count = counted.sum().to(scores.dtype)
    return losses if reduction == _NONE else losses.sum() / count if reduction == _MEAN else losses.sum(), count


def _nll_loss_backward(
    gradient: Tensor, scores: Tensor, target: Tensor, weight: None, reduction: int, ignored: int, count: Tensor
) -> Tensor:
    classes, counted = min(1, scores.dim() - 1), target != ignored
    each = torch.where(counted, -(gradient / count if reduction == _MEAN else gradient), 0.0)
    return torch.zeros_like(scores).scatter(classes, (target * counted).unsqueeze(classes), each.unsqueeze(classes))


_REWRITTEN: dict[Any, Callable[..., Any]] = {}
_UNDER_VMAP: dict[Any, Callable[..., Any]] = {}
if torch.__version__.startswith("2.0."):
    _REWRITTEN = {
        F.cross_entropy: _cross_entropy,
        F.embedding: _embedding,
        F.one_hot: _one_hot,
        F.rrelu: _rrelu,
        torch.multinomial: _multinomial,
        Tensor.multinomial: _multinomial,
        torch.repeat_interleave: _repeat_interleave,
        Tensor.repeat_interleave: _repeat_interleave,
    }
    _UNDER_VMAP = {
        **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _nll_loss),
        **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward),
    }
