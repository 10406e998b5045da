"""The CTC loss. Torch reads the lengths on the host, so it cannot be traced and is called from the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._recording import Recording
from ..poptorch_core import Error
from .custom_ops import record_host_call


def ctc_loss(
    recording: Recording, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **settings: Any
) -> Tensor:
    if settings.get("reduction") == "none":
        raise Error('PopTorch does not support ctc_loss with reduction="none".')
    labels = [targets, torch.as_tensor(input_lengths), torch.as_tensor(target_lengths)]

    def loss_and_gradient(tensors: list[Tensor]) -> list[Tensor]:
        scores = tensors[0].detach().float().requires_grad_()
        with torch.enable_grad():
            loss = F.ctc_loss(scores, *(each.long() for each in tensors[1:]), **settings)  # type: ignore[arg-type]
            gradient = torch.autograd.grad(loss, scores)[0] if recording.training else torch.zeros_like(scores)
        return [loss.detach(), gradient.contiguous()]

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, scores: Tensor) -> Tensor:
            like = [scores.new_empty(()), scores.float()]
            loss, ctx.gradient = record_host_call(recording, loss_and_gradient, [scores, *labels], like)
            return loss

        @staticmethod
        def backward(ctx: Any, seed: Tensor) -> Tensor:
            return (ctx.gradient * seed).to(log_probs.dtype)

    return Loss.apply(log_probs)
