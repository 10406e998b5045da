"""Where torch functions behave differently under PopTorch, while `forward` is traced."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._nested import tensors_in
from .._recording import Recording
from ..poptorch_core import Error
from .losses import LOSS_FUNCTIONS


class IpuFunctions(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSS_FUNCTIONS:
            return self._recording.mark_loss(_call_loss(func, args, kwargs))
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if tensor.numel() == 0:
                raise Error(f"{func.__name__} gives shape {tuple(tensor.shape)}: the IPU has no zero-sized tensors.")
            if tensor.dtype == torch.bfloat16 or tensor.is_complex():
                raise Error(f"{func.__name__} gives {tensor.dtype}, which the IPU has no arithmetic for.")
        return result


def _call_loss(func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    if func in (F.nll_loss, F.cross_entropy):
        scores, target = args
        if not target.is_floating_point():
            if kwargs.get("weight") is not None:
                raise Error(f"PopTorch does not support class weights in {func.__name__}.")
            args = scores, target.long()  # The IPU's labels are int32, which torch refuses.
    if func is F.ctc_loss and kwargs.get("reduction") == "none":
        raise Error('PopTorch does not support ctc_loss with reduction="none".')
    return func(*args, **kwargs)
