"""Operations that mean something to the compiler."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .. import host_ops
from ..absent import absent_from
from . import _recording
from ._annotations import (
    Attribute,
    MultiConv,
    NameScope,
    nop,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ._blocks import BeginBlock, Block, BlockFunction, LegacyBeginBlockFn, _BlockHook, removeBlocks  # noqa: F401
from ._compiler.custom_ops import record_custom_op
from ._compiler.loops import record_branch, record_loop
from ._hardware import ctc_beam_search_decoder, fps, nearest
from ._host_calls import CPU, ipu_print_tensor
from ._indexing import dynamic_slice, dynamic_update
from ._logging import logger
from .enums import MatMulSerializationMode
from .poptorch_core import Error

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "LegacyBeginBlockFn",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
__getattr__ = absent_from("poptorch.ops")


def isRunningOnIpu() -> bool:
    """Whether an executor is tracing the caller. It says nothing about hardware."""
    return _recording.current() is not None


class _UnsupportedReduction(ValueError, AssertionError):
    """The SDK asserts."""


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Reduce `x` by "sum", "mean" or "none", and mark the result as a loss."""
    reductions = {"sum": Tensor.sum, "mean": Tensor.mean, "none": Tensor.clone}
    if reduction not in reductions:
        raise _UnsupportedReduction(
            f'Unsupported reduction type: it must be "sum", "mean" or "none", not {reduction!r}'
        )
    loss = reductions[reduction](x)  # type: ignore[operator]
    recording = _recording.current()
    return recording.mark_loss(loss) if recording else loss


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Mark values that an IPU keeps instead of recomputing. An identity."""
    for argument in tensors:
        values = argument if isinstance(argument, (list, tuple)) else [argument]
        if not all(isinstance(value, Tensor) for value in values):
            raise ValueError("recomputationCheckpoint takes only tensors, or lists or tuples of them")
    recording = _recording.current()
    if recording:
        recording.mark_checkpoint()
    return tensors[0] if len(tensors) == 1 else tensors


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Feed `body` its own outputs `count` times, in an inference model. It is traced once, not unrolled."""
    if not isinstance(inputs, list) or not inputs or not all(isinstance(each, Tensor) for each in inputs):
        raise ValueError("for_loop takes its inputs as a list of tensors")
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"for_loop takes a count of 0 or more, not {count!r}")

    iteration = _giving_a_list(body, "A for_loop's body")
    recording = _recording.current()
    if recording:
        return record_loop(recording, count, iteration, inputs)
    logger.warning("Outside an executor, for_loop runs its body only once, as it does in the SDK.")
    return iteration(*inputs)


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: list[Tensor],
    else_body: Callable[..., Any],
    else_inps: list[Tensor],
) -> list[Tensor]:
    """The outputs of the chosen branch, in an inference model. Both are traced, and only that one runs."""
    for inputs in (then_inps, else_inps):
        if not isinstance(inputs, list) or not all(isinstance(each, Tensor) for each in inputs):
            raise ValueError("cond takes the inputs of each branch as a list of tensors")
    then_body, else_body = (_giving_a_list(body, "A branch of cond") for body in (then_body, else_body))
    recording = _recording.current()
    if not recording or not isinstance(condition, Tensor):
        return then_body(*then_inps) if condition else else_body(*else_inps)
    if condition.numel() != 1:
        raise Error(f"The condition of cond must hold one element, but has shape {tuple(condition.shape)}.")
    chosen = condition.reshape(()).bool()
    first = record_branch(recording, chosen, then_body, then_inps)
    second = record_branch(recording, ~chosen, else_body, else_inps)
    kinds = [[(tuple(each.shape), each.dtype) for each in outputs] for outputs in (first, second)]
    if kinds[0] != kinds[1]:
        raise Error(f"The branches of cond must return tensors alike, but give {kinds[0]} and {kinds[1]}.")
    return [torch.where(chosen, *pair) for pair in zip(first, second)]


def _giving_a_list(body: Callable[..., Any], what: str) -> Callable[..., list[Tensor]]:
    def call(*tensors: Tensor) -> list[Tensor]:
        outputs = body(*tensors)
        outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
        if not all(isinstance(each, Tensor) for each in outputs):
            raise ValueError(f"{what} must return a tensor, or a list of tensors")
        return outputs

    return call


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    """`lhs @ rhs` in `factor` pieces. Only pieces of the summed dimension, added in half, change the result."""
    if not isinstance(mode, MatMulSerializationMode):
        raise AssertionError(f"mode must be a MatMulSerializationMode, but got {mode!r}")
    recording = _recording.current()
    if mode is MatMulSerializationMode.Disabled or factor < 2 or not recording:
        return torch.matmul(lhs, rhs)
    size = {
        MatMulSerializationMode.InputChannels: lhs.shape[:-1].numel(),
        MatMulSerializationMode.ReducingDim: lhs.shape[-1],
        MatMulSerializationMode.OutputChannels: rhs.shape[-1],
    }[mode]
    if size % factor:
        raise Error(f"serializedMatMul cannot split {mode.name} of size {size} into {factor} equal pieces.")
    if mode is not MatMulSerializationMode.ReducingDim or keep_precision or {lhs.dtype, rhs.dtype} != {torch.half}:
        product = torch.matmul(lhs, rhs)
        whole = {MatMulSerializationMode.InputChannels: rhs, MatMulSerializationMode.OutputChannels: lhs}
        recording.mark_serialized(whole.get(mode, product), factor)
        return product
    pieces = map(torch.matmul, lhs.chunk(factor, -1), rhs.chunk(factor, max(0, rhs.dim() - 2)))
    return functools.reduce(torch.add, pieces)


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
