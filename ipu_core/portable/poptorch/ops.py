"""Operations that mean something to the compiler."""

from __future__ import annotations

import ctypes
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .. import host_ops
from . import _recording
from ._blocks import BeginBlock, Block, BlockFunction, removeBlocks
from ._compiler.custom_ops import record_custom_op
from ._compiler.loops import record_loop
from ._logging import logger
from .poptorch_core import Error

__all__ = [
    "BeginBlock",
    "Block",
    "BlockFunction",
    "custom_op",
    "for_loop",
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


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Feed `body` its own outputs `count` times, in an inference model. It is traced once, not unrolled."""
    if not isinstance(inputs, list) or not inputs or not all(isinstance(each, Tensor) for each in inputs):
        raise ValueError("for_loop takes its inputs as a list of tensors")
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"for_loop takes a count of 0 or more, not {count!r}")

    def iteration(*tensors: Tensor) -> list[Tensor]:
        outputs = body(*tensors)
        outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
        if not all(isinstance(each, Tensor) for each in outputs):
            raise ValueError("A for_loop's body must return a tensor, or a list of tensors")
        return outputs

    recording = _recording.current()
    if recording:
        return record_loop(recording, count, iteration, inputs)
    logger.warning("Outside an executor, for_loop runs its body only once, as it does in the SDK.")
    return iteration(*inputs)


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[Tensor]:
    """Run the op of that name, domain and version. Its outputs are shaped and typed like `example_outputs`."""
    attributes = {key: _checked_attribute(key, value) for key, value in (attributes or {}).items()}
    recording = _recording.current()
    if not recording:
        logger.warning(f"Outside an executor, the custom op {name} returns zeros, as it does in the SDK.")
        return [torch.zeros_like(example) for example in example_outputs]
    try:
        op = host_ops.find(domain, name, domain_version)
    except LookupError as error:
        raise Error(str(error)) from None
    return record_custom_op(recording, op, list(inputs), list(example_outputs), attributes)


def _checked_attribute(key: Any, value: Any) -> Any:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    kinds = {next((kind for kind in (float, int, str) if isinstance(item, kind)), None) for item in items}
    is_ascii = isinstance(key, str) and all(text.isascii() for text in (key, *items) if isinstance(text, str))
    if None in kinds or len(kinds) > 1 or not is_ascii:
        raise ValueError(
            f"The attribute {key!r}={value!r} must have an ASCII name, and be a float, an int, an ASCII string, "
            "or a list or tuple of one of these"
        )
    items = [ctypes.c_float(item).value if isinstance(item, float) else item for item in items]
    return items if isinstance(value, (list, tuple)) else items[0]
