"""`torch.ops.poptorch`: the operators behind PopTorch's functions, which some programs call directly.

They are Python functions in torch's namespace. Tracing sees what they call, so they need no kernels.
"""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from . import ops
from .poptorch_core import Error

# Each takes the compiler's own arguments, and has a public function that does its job.
_USE_INSTEAD = {
    "Attribute": "clear_attribute set_attribute",
    "Block": "begin_ipu_block end_ipu_block",
    "CPU": "call_cpu_op end_cpu_op",
    "MultiConv": "begin_multi_conv end_multi_conv",
    "cond": "end_if_block start_else_block start_if_block",
    "custom_op": "custom_operation",
    "for_loop": "end_for_loop start_for_loop",
    "ipu_print_tensor": "ipu_print_tensor",
    "serializedMatMul": "set_matmul_serialization",
    "trainingModel": "optimizer_group",
}


def push_name_scope(name: str) -> None:
    ops.NameScope(name)


def pop_name_scope() -> None:
    """Names are only for the IPU's profile."""


def internal_cast(tensor: Tensor, dtype: str) -> Tensor:
    if dtype not in ("FLOAT", "FLOAT16"):
        raise Error(f'ipu-core emulates internal_cast to "FLOAT" and "FLOAT16", not to {dtype!r}. Use Tensor.to().')
    if ops.isRunningOnIpu():
        return tensor.to(torch.half if dtype == "FLOAT16" else torch.float)
    return tensor.float() if dtype == "FLOAT16" else tensor  # As in the SDK, whose host has no half arithmetic.


def identity_loss(x: Tensor, reduction: int) -> Tensor:
    return ops.identity_loss(x, {0: "sum", 1: "mean", 2: "none"}.get(reduction, str(reduction)))


def install() -> None:
    vars(torch.ops.poptorch).update(
        {name: _refusal(name, public) for public, names in _USE_INSTEAD.items() for name in names.split()},
        push_name_scope=push_name_scope,
        pop_name_scope=pop_name_scope,
        internal_cast=internal_cast,
        identity_loss=identity_loss,
        nop=ops.nop,
        recomputation_checkpoint=ops.recomputationCheckpoint,
        set_available_memory=ops.set_available_memory,
        set_overlap_for_input=ops.set_overlap_for_input,
        set_overlap_for_output=ops.set_overlap_for_output,
        dynamic_slice=ops.dynamic_slice,
        dynamic_update=ops.dynamic_update,
        ctc_beam_search_decoder=ops.ctc_beam_search_decoder,
        fps=ops.fps,
        nearest=ops.nearest,
        nearest_batch_list=ops.nearest,
    )


def _refusal(name: str, public: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(f"torch.ops.poptorch.{name} is not in ipu-core's emulation. Use poptorch.{public}.")

    return refuse
