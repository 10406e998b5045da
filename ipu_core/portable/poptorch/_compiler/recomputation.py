"""Code that repeats a part of `forward` or its random draws, as `torch.utils.checkpoint` does."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils import checkpoint

from .._logging import logger
from ..poptorch_core import Error
from .graphs import is_random

_REMEDY = "To recompute a layer, use torch.utils.checkpoint or poptorch.recomputationCheckpoint."


@contextlib.contextmanager
def checkpoints_as_plain_calls() -> Iterator[None]:
    """A traced recomputation would draw new dropout masks, and update batch norm's statistics twice.

    We replace what `checkpoint` calls, and not `checkpoint` itself, which the user may have imported by name.
    """
    replacements = [
        (checkpoint.CheckpointFunction, "apply", _reentrant),
        (checkpoint, "_checkpoint_without_reentrant", _not_reentrant),  # Torch 2.0.
        (checkpoint, "_checkpoint_without_reentrant_generator", _around_the_call),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                undo.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _not_reentrant(function: Callable[..., Any], preserve_rng_state: bool, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _around_the_call(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield  # Torch calls the function here.


@contextlib.contextmanager
def refusing_own_recomputation(graph: fx.Graph, parameters: dict[str, Tensor]) -> Iterator[None]:
    """Around the backward pass. A hand-written checkpoint may lose gradients, or use other masks than `forward`."""
    with _seeding_before_draws(graph) as calls:
        yield
    if calls:
        raise Error(f"A custom backward calls torch.{calls[0]}, but the device cannot repeat its draws. {_REMEDY}")
    for name, parameter in parameters.items():
        if parameter.grad is not None:
            raise Error(f"The model calls backward() itself, and that gradient of {name} would be lost. {_REMEDY}")


@contextlib.contextmanager
def warning_of_seeding(graph: fx.Graph) -> Iterator[None]:
    """Around `forward`, which may seed or rewind the host's generator to repeat a draw."""
    with _seeding_before_draws(graph) as calls:
        yield
    if calls:
        logger.warning(
            f"forward calls torch.{calls[0]}, which does not reach the device: every draw there is new. "
            "To use a draw twice, keep its tensor. To seed the device, use Options.randomSeed()."
        )


@contextlib.contextmanager
def _seeding_before_draws(graph: fx.Graph) -> Iterator[list[str]]:
    """On exit, the list names each call that set torch's generator and was followed by a random operation."""
    calls: list[tuple[str, int]] = []
    found: list[str] = []

    def noted(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append((name, len(graph.nodes)))
        return function(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for owner, name in itertools.product((torch, torch.random), ("manual_seed", "set_rng_state")):
            undo.enter_context(mock.patch.object(owner, name, functools.partial(noted, name, getattr(owner, name))))
        yield found
    found.extend(name for name, position in calls if any(map(is_random, list(graph.nodes)[position:])))
