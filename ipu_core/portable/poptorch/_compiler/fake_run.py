"""Running a model on fake tensors, under the executor's rules. The compiler and the planner both start from this."""

from __future__ import annotations

import contextlib
from typing import ContextManager, Iterator

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from ...strict import Breach
from .. import _recording
from .._module_state import ModuleState
from .._scopes import dtype_to_trace
from .._strict.forward import CheckedFunctions
from . import graphs
from .failures import pointing_at_the_users_line
from .frozen import noticing_frozen_state
from .layers import traceable_layers


class FakeRun:
    """Fakes of a model's state and inputs. Enter `tracing`, and inside it `forward` around the call of the model."""

    def __init__(self, model: nn.Module, state: ModuleState, inputs: list[Tensor], training: bool) -> None:
        self._model, self._module_state, self._training = model, state, training
        self._counters: list[tuple[Tensor, Tensor]] = []
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.real_state = state.tensors()
        self.state, self.inputs = self.fakes_of(self.real_state), self.fakes_of(inputs)
        self.trainable = [i for i in range(state.parameter_count) if training and self.real_state[i].requires_grad]
        for index in self.trainable:
            self.state[index].requires_grad_()
        self.breaches: list[Breach] = []  # What the SDK would refuse.
        self.warnings: list[str] = []  # Of Python values that compiling freezes.

    def fakes_of(self, tensors: list[Tensor], widen: bool = True) -> list[Tensor]:
        specs = [(t.shape, graphs.traced_dtype(dtype_to_trace(t)) if widen else t.dtype) for t in tensors]
        with self.mode:
            return [torch.empty(shape, dtype=dtype) for shape, dtype in specs]

    def real_weights(self) -> ContextManager[None]:
        """Give the model its real state back for a while, for code that runs on the host."""
        return self._module_state.replaced_by(self.real_state)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The settings that hold for both the forward and the backward pass."""
        with traceable_layers(self._model) as self._counters, pointing_at_the_users_line():  # noqa: SIM117
            with _device_neutral_operations(), torch.set_grad_enabled(self._training), self.mode:
                yield

    @contextlib.contextmanager
    def forward(self, recording: _recording.Recording) -> Iterator[None]:
        """Put the fakes into the model, check each function that it calls, and record its marks."""
        functions = CheckedFunctions(
            recording, self.real_state, self.state, self.mode, self._counters, self.inputs, self.breaches
        )
        with noticing_frozen_state(self._model, self.warnings), self._module_state.replaced_by(self.state):  # noqa: SIM117
            with _recording.into(recording), functions:
                yield


@contextlib.contextmanager
def _device_neutral_operations() -> Iterator[None]:
    """Keep the CPU's own fused kernels out of the graph, so that it runs on any device."""
    cuda = torch.backends.cuda  # The attention switches live here, and govern the CPU too.
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        undo.callback(cuda.enable_flash_sdp, cuda.flash_sdp_enabled())
        cuda.enable_flash_sdp(False)
        if hasattr(cuda, "allow_fp16_bf16_reduction_math_sdp"):  # Else half attention is computed in float32.
            undo.callback(cuda.allow_fp16_bf16_reduction_math_sdp, cuda.fp16_bf16_reduction_math_sdp_allowed())
            cuda.allow_fp16_bf16_reduction_math_sdp(True)
        yield
