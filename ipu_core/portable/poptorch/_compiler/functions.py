"""Where torch functions behave differently under PopTorch, while `forward` is traced."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._nested import map_tensors, tensors_in
from .._recording import Recording
from ..poptorch_core import Error
from .losses import LOSS_FUNCTIONS

# Layers compute in their input's dtype, whatever their weights'. Stock torch mostly refuses a mix.
_FOLLOW_INPUT = {
    *(getattr(F, f"{name}{n}d") for name in ("conv", "conv_transpose") for n in (1, 2, 3)),
    *(F.linear, F.prelu, F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm),
    *(F.bilinear, F.multi_head_attention_forward),
    *(torch.gru_cell, torch.lstm_cell, torch.rnn_relu_cell, torch.rnn_tanh_cell),
    *LOSS_FUNCTIONS,
}
_KEEP_RUNNING_STATISTICS = (F.batch_norm, F.instance_norm)
# These promote a mix of half and float32, as element-wise operations do.
_PROMOTE = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("addmm", "baddbmm", "bmm", "dot", "einsum", "matmul", "mm", "mv", "__matmul__")
    if hasattr(owner, name)
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class IpuFunctions(TorchFunctionMode):
    def __init__(self, recording: Recording, state: list[Tensor], stand_ins: list[Tensor], fake_mode: Any) -> None:
        super().__init__()
        self._recording = recording
        self._fake_mode = fake_mode
        self._stand_ins = dict(zip(map(id, state), stand_ins))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:
            raise Error("forward rebinds a tensor's .data. Change it in place, as with copy_() or +=.")
        operands = tensors_in((args, kwargs))
        if any(getattr(tensor, "fake_mode", self._fake_mode) is not self._fake_mode for tensor in operands):
            raise Error("forward uses a tensor that an earlier compilation left behind, and that holds no data.")
        if any(id(tensor) in self._stand_ins for tensor in operands):
            # A weight reached through a plain list, say, and not through its module.
            args, kwargs = map_tensors(lambda tensor: self._stand_ins.get(id(tensor), tensor), (args, kwargs))
        args, kwargs = _with_matching_dtypes(func, args, kwargs or {})
        if func in LOSS_FUNCTIONS:
            return self._recording.mark_loss(_call_loss(func, args, kwargs))
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if tensor.numel() == 0:
                raise Error(f"{func.__name__} gives shape {tuple(tensor.shape)}: the IPU has no zero-sized tensors.")
            if tensor.dtype == torch.bfloat16 or tensor.is_complex():
                raise Error(f"{func.__name__} gives {tensor.dtype}, which the IPU has no arithmetic for.")
        return result


def _with_matching_dtypes(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if func not in _FOLLOW_INPUT and func not in _PROMOTE:
        return args, kwargs
    dtypes = [each.dtype for each in tensors_in((args, kwargs)) if each.is_floating_point()]
    if len(set(dtypes)) < 2:
        return args, kwargs
    dtype = torch.float32 if func in _PROMOTE else kwargs["input"].dtype if "input" in kwargs else dtypes[0]
    statistics = [*args[1:3], *map(kwargs.get, ("running_mean", "running_var"))]
    kept = {id(each) for each in statistics if func in _KEEP_RUNNING_STATISTICS}
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() and id(t) not in kept else t, (args, kwargs))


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
