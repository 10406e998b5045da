"""Torch's layers whose Python code reads a tensor's value, or refuses dtypes that PopTorch takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .recomputation import checkpoints_as_plain_calls


@contextlib.contextmanager
def traceable_layers(model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yields the running mean and the count of each batch norm that needs `cumulative_batch_norm`."""
    counters: list[Any] = []
    with contextlib.ExitStack() as undo:

        def override(layer: nn.Module, name: str, value: Any) -> None:
            if name in vars(layer):
                undo.callback(vars(layer).__setitem__, name, vars(layer)[name])
            else:
                undo.callback(vars(layer).pop, name)
            vars(layer)[name] = value

        undo.enter_context(checkpoints_as_plain_calls())
        distribution = torch.distributions.Distribution  # It checks the values of its arguments.
        undo.callback(distribution.set_default_validate_args, distribution._validate_args)
        distribution.set_default_validate_args(False)
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                if layer.momentum is None and layer.training and layer.track_running_stats:
                    override(layer, "momentum", 1.0)
                    counters.append((layer.running_mean, layer.num_batches_tracked))
            elif isinstance(layer, nn.RNNBase):
                override(layer, "check_input", functools.partial(_check_shape_only, layer, layer.check_input))
            elif isinstance(layer, (nn.TransformerEncoder, nn.TransformerDecoder)):
                override(layer, "forward", functools.partial(_without_looking_at_the_mask, layer.forward))
        yield counters


def cumulative_batch_norm(count: Tensor, images: Tensor, mean: Tensor, variance: Tensor, **settings: Any) -> Tensor:
    """The plain average over `count` batches. With a momentum of 1, the copies get this batch's statistics."""
    latest = [each.float().clone() for each in (mean, variance)]
    result = F.batch_norm(images, latest[0], latest[1], **settings)
    with torch.no_grad():
        for running, new in zip((mean, variance), latest):
            running.copy_(running + (new - running) / count)
    return result


def strided_group_norm(
    norm: Callable[..., Tensor],
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Channel c is in group c % num_groups, and keeps its own weight and bias. Torch groups neighbours."""
    if input.shape[1] % num_groups:
        return norm(input, num_groups)  # For torch's own error.

    def regrouped(tensor: Tensor, dim: int, groups: int) -> Tensor:
        return tensor.unflatten(dim, (-1, groups)).transpose(dim, dim + 1).flatten(dim, dim + 1)

    affine = [None if each is None else regrouped(each, 0, num_groups) for each in (weight, bias)]
    result = norm(regrouped(input, 1, num_groups).contiguous(), num_groups, *affine, *args, **kwargs)
    return regrouped(result, 1, input.shape[1] // num_groups).contiguous()


def _check_shape_only(layer: nn.RNNBase, check: Callable[..., None], sequence: Tensor, batch_sizes: Any) -> None:
    check(sequence.to(next(layer.parameters()).dtype) if sequence.is_floating_point() else sequence, batch_sizes)


def _without_looking_at_the_mask(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Left to guess, these layers compare the mask with a causal one, which only chooses a faster kernel."""
    signature = inspect.signature(forward)
    bound = signature.bind(*args, **kwargs)
    for name in ("is_causal", "tgt_is_causal"):
        if name in signature.parameters and bound.arguments.get(name, signature.parameters[name].default) is None:
            bound.arguments[name] = False
    return forward(*bound.args, **bound.kwargs)
