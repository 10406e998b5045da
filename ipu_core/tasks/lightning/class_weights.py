"""Cross entropy with class weights, which PopTorch's own loss refuses, from operations that it has."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class ClassWeights(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_weighted = func in (F.cross_entropy, F.nll_loss) and kwargs.get("weight") is not None
        if not is_weighted or args[1].is_floating_point() or args[0].dim() < 2:
            return func(*args, **kwargs)
        scores, targets, weights = args[0].float().movedim(1, -1), args[1][..., None], kwargs["weight"].float()
        costs = -(scores.log_softmax(-1) if func is F.cross_entropy else scores)
        counts = targets != kwargs["ignore_index"]
        is_target = (targets == torch.arange(len(weights), device=targets.device)) & counts
        losses = (costs.masked_fill(~is_target, 0) * weights).sum(-1)
        if smoothing := kwargs.get("label_smoothing"):
            losses = (1 - smoothing) * losses + smoothing * (costs * weights * counts.float()).mean(-1)
        if kwargs["reduction"] == "none":
            return losses
        return losses.sum() / (is_target.float() * weights).sum() if kwargs["reduction"] == "mean" else losses.sum()
