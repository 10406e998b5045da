"""Where torch functions behave differently under PopTorch, while `forward` is traced."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...strict import warn_once
from .._logging import logger
from .._nested import map_tensors, tensors_in
from .._recording import Recording
from ..poptorch_core import Error
from .ctc import ctc_loss
from .layers import cumulative_batch_norm, strided_group_norm
from .losses import LOSS_FUNCTIONS
from .old_torch import traceable

# Layers compute in their input's dtype, whatever their weights'. Stock torch mostly refuses a mix.
_FOLLOW_INPUT = {
    *(getattr(F, f"{name}{n}d") for name in ("conv", "conv_transpose") for n in (1, 2, 3)),
    *(F.linear, F.prelu, F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm),
    *(F.bilinear, F.multi_head_attention_forward),
    *(torch.gru_cell, torch.lstm_cell, torch.rnn_relu_cell, torch.rnn_tanh_cell),
    *(torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh),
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
_BATCH_NORM_IN_INFERENCE = (
    "Warning: an inferenceModel has batch norm in training mode, which uses each micro batch's own statistics. As on "
    "an IPU, its running statistics stay as they are. Call model.eval() to use them."
)
_HOST_TENSOR_CHANGED = (
    "Warning: forward changes a tensor that is neither an input nor a buffer. As on an IPU that happens once, on the "
    "host, when the model is compiled. To change it in every step, use register_buffer()."
)
_IN_PLACE_OPERATORS = {f"__{name}__" for name in ("iadd", "idiv", "imul", "isub", "itruediv", "setitem")}
_DRAWS = {
    f"{x}_" for x in ["bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "random", "uniform"]
}
_FROM_NUMBERS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class IpuFunctions(TorchFunctionMode):
    def __init__(
        self,
        recording: Recording,
        state: list[Tensor],
        stand_ins: list[Tensor],
        fake_mode: Any,
        counters: list[tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__()
        self._recording = recording
        self._fake_mode = fake_mode
        self._reported: set[int] = set()
        self._constants: set[int] = set()  # The host's tensors that the graph reads, by the id of their base.
        self._stand_ins = dict(zip(map(id, state), stand_ins))
        # From the running mean of each batch norm that has no momentum, to its count of batches.
        self._counters = {id(self._stand_ins[id(mean)]): self._stand_ins[id(count)] for mean, count in counters}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:
            raise Error(
                "forward assigns to a tensor's .data, as both `w.data = x` and `w.data *= x` do. Leave out .data, "
                "and write w.copy_(x) or w.mul_(x) under torch.no_grad()."
            )
        if any(isinstance(each, torch.Generator) for each in (*args, *(kwargs or {}).values())):
            raise Error(
                f"forward gives {func.__name__} a torch.Generator, but the device has its own. Leave out `generator`, "
                "and seed the device with Options.randomSeed()."
            )
        operands = tensors_in((args, kwargs))
        if any(getattr(tensor, "fake_mode", self._fake_mode) is not self._fake_mode for tensor in operands):
            raise Error("forward uses a tensor that an earlier compilation left behind, and that holds no data.")
        if self._changes_only_the_host(func, operands):
            warn_once(_HOST_TENSOR_CHANGED)
            with ThreadPoolExecutor(1) as untraced:  # Tracing is a state of the thread.
                return untraced.submit(func, *args, **(kwargs or {})).result()
        if self._recording.training:
            self._report_untrained(operands)
        if any(id(tensor) in self._stand_ins for tensor in operands):
            # A weight reached through a plain list, say, and not through its module.
            args, kwargs = map_tensors(lambda tensor: self._stand_ins.get(id(tensor), tensor), (args, kwargs))
        if func in _FOLLOW_INPUT and func not in LOSS_FUNCTIONS:
            _refuse_integer_input(func, operands)
        args, kwargs = with_matching_dtypes(func, *_on_the_tracing_device(func, args, kwargs or {}))
        if func in LOSS_FUNCTIONS:
            return self._recording.mark_loss(_call_loss(self._recording, func, args, kwargs))
        if func in (F.group_norm, torch.group_norm) and self._recording.strided_groups:
            return strided_group_norm(func, *args, **kwargs)
        if func is F.batch_norm and kwargs["training"] and args[1] is not None and not self._recording.training:
            warn_once(_BATCH_NORM_IN_INFERENCE)
            args = args[0], None, None
        if func is F.batch_norm and id(args[1]) in self._counters and kwargs["training"]:
            return cumulative_batch_norm(self._counters[id(args[1])], *args, **kwargs)
        if func is Tensor.random_:
            return _random_integers(*args, **kwargs)
        dtype = kwargs.get("dtype") or (args[0].dtype if func is Tensor.new_tensor else None)
        if func in _FROM_NUMBERS and self._recording.scopes.current and dtype == torch.half:
            return func(*args, **{**kwargs, "dtype": torch.float32}).half()  # Half may stand for another format.
        result = traceable(func)(*args, **kwargs)
        for tensor in tensors_in(result):
            # `cat` skips a `torch.tensor([])`, from which some libraries build up a tensor.
            if tensor.numel() == 0 and func is not torch.tensor:
                raise Error(f"{func.__name__} gives shape {tuple(tensor.shape)}: the IPU has no zero-sized tensors.")
            if tensor.dtype == torch.bfloat16 or tensor.is_complex():
                raise Error(f"{func.__name__} gives {tensor.dtype}, which the IPU has no arithmetic for.")
        return result

    def _changes_only_the_host(self, func: Callable[..., Any], operands: list[Tensor]) -> bool:
        """Whether the call changes a plain attribute, say, by values that need no device."""
        on_host = [each for each in operands if not isinstance(each, FakeTensor) and id(each) not in self._stand_ins]
        bases = [id(each if each._base is None else each._base) for each in on_host]
        name = getattr(func, "__name__", "")
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        is_in_place = is_in_place and name not in _DRAWS  # Frozen noise would be no use.
        # The graph takes a constant's value when tracing ends, so one that it reads already must not change.
        if is_in_place and len(on_host) == len(operands) > 0 and bases[0] not in self._constants:
            return not any(each.requires_grad for each in on_host)
        self._constants.update(bases)
        return False

    def _report_untrained(self, operands: list[Tensor]) -> None:
        for tensor in operands:
            known = isinstance(tensor, FakeTensor) or id(tensor) in self._stand_ins or id(tensor) in self._reported
            if not known and tensor.requires_grad:
                self._reported.add(id(tensor))
                logger.warning(
                    f"forward uses a tensor of shape {tuple(tensor.shape)} that requires grad, but is not a parameter "
                    "of the model. It is compiled as a constant, and not trained."
                )


def _on_the_tracing_device(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Code that was written for PopTorch may name the "ipu" device."""

    def replaced(value: Any) -> Any:
        return "cpu" if isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "ipu" else value

    if "device" in kwargs:
        kwargs = {**kwargs, "device": replaced(kwargs["device"])}
    return tuple(map(replaced, args)) if func is Tensor.to else args, kwargs


def _refuse_integer_input(func: Callable[..., Any], operands: list[Tensor]) -> None:
    """Torch's own error comes only when the program runs, and names neither the layer nor the cure."""
    if not operands[0].is_floating_point() and any(each.is_floating_point() for each in operands):
        raise Error(f"{func.__name__} takes floats, but was given {operands[0].dtype}. Convert it, as with .float().")


def with_matching_dtypes(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if func not in _FOLLOW_INPUT and func not in _PROMOTE:
        return args, kwargs
    dtypes = [each.dtype for each in tensors_in((args, kwargs)) if each.is_floating_point()]
    if len(set(dtypes)) < 2:
        return args, kwargs
    dtype = torch.float32 if func in _PROMOTE else kwargs["input"].dtype if "input" in kwargs else dtypes[0]
    statistics = [*args[1:3], *map(kwargs.get, ("running_mean", "running_var"))]
    kept = {id(each) for each in statistics if func in _KEEP_RUNNING_STATISTICS}
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() and id(t) not in kept else t, (args, kwargs))


def _random_integers(tensor: Tensor, *bounds: Any, **kwargs: Any) -> Tensor:
    """Torch's overload with a lower bound is named `from`, which fx cannot write as Python."""
    bounds += tuple(kwargs.pop(name) for name in ("from", "to") if name in kwargs)
    if len(bounds) < 2:
        return tensor.random_(*bounds, **kwargs)
    low, high = bounds
    if high is None:
        raise Error("random_ with a lower bound needs an upper bound too.")
    return tensor.random_(high - low, **kwargs).add_(low)


def _call_loss(recording: Recording, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    if func in (F.nll_loss, F.cross_entropy):
        scores, target = args
        if not target.is_floating_point():
            if kwargs.get("weight") is not None:
                raise Error(f"PopTorch does not support class weights in {func.__name__}.")
            args = scores, target.long()  # The IPU's labels are int32, which torch refuses.
    if func is F.ctc_loss:
        return ctc_loss(recording, *args, **kwargs)
    return traceable(func)(*args, **kwargs)
