"""Checking each torch call of a traced `forward` against the SDK's rules."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ...strict import Breach
from .._compiler.failures import users_line
from .._compiler.functions import IpuFunctions
from .._nested import tensors_in
from .._recording import Recording
from . import operations
from .devices import Place, Places

_PORTABLE = str(Path(__file__).parents[2])
# Torch 2.0 computes these with `addmm`, whose check of dtypes runs before PopTorch sees the call.
_THROUGH_ADDMM = {
    *(torch.addmm, Tensor.addmm, F.multi_head_attention_forward),
    *(torch.gru_cell, torch.lstm_cell, torch.rnn_relu_cell, torch.rnn_tanh_cell),
}


class CheckedFunctions(IpuFunctions):
    """Runs each call as `IpuFunctions` does, and adds to `breaches` the first of each kind that it sees."""

    def __init__(
        self,
        recording: Recording,
        state: list[Tensor],
        stand_ins: list[Tensor],
        fake_mode: Any,
        counters: list[tuple[Tensor, Tensor]],
        inputs: list[Tensor],
        breaches: list[Breach],
    ) -> None:
        super().__init__(recording, state, stand_ins, fake_mode, counters)
        self._breaches = breaches
        self._places = Places()
        # PopTorch compiles integer and boolean buffers in as constants.
        self._places.put(stand_ins, Place.CONSTANT)
        self._places.put([*inputs, *(each for each in stand_ins if each.is_floating_point())], Place.VARIABLE)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, position = kwargs or {}, self._recording.position()
        result = super().__torch_function__(func, types, args, kwargs)
        results = [args[0]] if func is Tensor.__setitem__ else tensors_in(result)
        if not results:
            return result
        self._recording.scopes.claim(results)
        operands, traced = tensors_in((args, kwargs)), self._recording.operations_since(position)
        place = self._places.of_result(func, args, kwargs, operands)
        if place is Place.CONSTANT and any(torch.Tag.nondeterministic_seeded in each.tags for each in traced):
            place = Place.VARIABLE
        self._check_devices(func, args, kwargs, operands)
        if place is Place.VARIABLE:
            self._check_dtypes(func, operands)
            self._check_operations(func, traced, operations.refused_use(func, args, kwargs, result))
        self._places.put(results, place)
        return result

    def _check_devices(self, func: Callable[..., Any], args: Any, kwargs: Any, operands: list[Tensor]) -> None:
        if self._places.moves_to_host(func, args, kwargs):
            self._note("move to CPU", "Illegal move to CPU: forward takes a tensor off the IPU", "Return it instead.")
        # A recurrent layer lists its weights a second time, and torch moves that list with the model.
        stray = None if func in operations.RECURRENT else self._places.stray(func, operands)
        if stray is not None:
            self._note(
                "CPU tensor",
                f"Expected an IPU tensor, but {func.__name__} is given a CPU one of shape {tuple(stray.shape)}",
                "Only the model's parameters and buffers move to the IPU. Register it as a buffer, "
                "or move it in forward with .to(x.device).",
            )

    def _check_dtypes(self, func: Callable[..., Any], operands: list[Tensor]) -> None:
        is_addmm = func in _THROUGH_ADDMM or (func is F.linear and len(operands) == 3 and operands[0].dim() in (2, 3))
        if func is F.multi_head_attention_forward:
            operands = operands[:4]  # The inputs and the first weight. A mask may have another dtype.
        if is_addmm and {torch.float16, torch.float32} <= {each.dtype for each in operands}:
            self._note(
                "mixed dtypes",
                f"mat1 and mat2 must have the same dtype, but {func.__name__} is given float16 and float32",
                "Cast the weights in forward, as with weight.to(x.dtype).",
            )

    def _check_operations(self, func: Callable[..., Any], traced: list[Any], refused_use: str | None) -> None:
        lacking = [each._schema.name for each in traced if not operations.is_supported(each)]
        for name in [refused_use] if refused_use else [] if func in operations.SUPPORTED_WHOLE else lacking:
            self._note(name, f"PopTorch cannot run {name}", "Write it with operations that PopTorch has.")

    def _note(self, kind: str, problem: str, remedy: str) -> None:
        if any(each.kind == kind for each in self._breaches):
            return
        stack = traceback.extract_stack()
        inner = [place for place, frame in enumerate(stack) if frame.name == "__torch_function__"]
        caller = stack[inner[0] - 1]
        if caller.filename.startswith(_PORTABLE):
            return  # One of PopTorch's own functions, which the SDK implements in another way.
        line = users_line(stack[: inner[0]])
        self._breaches.append(Breach(kind, f"{problem}{f', at {line}' if line else ''}. {remedy}"))
