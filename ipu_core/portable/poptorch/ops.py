"""Operations that mean something to the compiler."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import _recording
from ._blocks import BeginBlock, Block, BlockFunction, removeBlocks

__all__ = [
    "BeginBlock",
    "Block",
    "BlockFunction",
    "identity_loss",
    "isRunningOnIpu",
    "recomputationCheckpoint",
    "removeBlocks",
]


def isRunningOnIpu() -> bool:
    """Whether an executor is tracing the caller. It says nothing about hardware."""
    return _recording.current() is not None


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Reduce `x` by "sum", "mean" or "none", and mark the result as a loss."""
    reductions = {"sum": Tensor.sum, "mean": Tensor.mean, "none": Tensor.clone}
    if reduction not in reductions:
        raise ValueError(f'The reduction must be "sum", "mean" or "none", not {reduction!r}')
    loss = reductions[reduction](x)  # type: ignore[operator]
    recording = _recording.current()
    return recording.mark_loss(loss) if recording else loss


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Mark values that an IPU keeps instead of recomputing. An identity."""
    for argument in tensors:
        values = argument if isinstance(argument, (list, tuple)) else [argument]
        if not all(isinstance(value, Tensor) for value in values):
            raise ValueError("recomputationCheckpoint takes only tensors, or lists or tuples of them")
    return tensors[0] if len(tensors) == 1 else tensors
