"""The half of `PoplarExecutor` that moves weights and state between the host and the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _wrapping, optim
from ._arguments import Arguments
from ._host_copy import HostCopy
from ._module_state import ModuleState
from ._optimizer_settings import OptimizerSettings
from ._runtime import device_state
from ._runtime.program import Program
from .enums import ConnectionType
from .options import Options
from .poptorch_core import Error, TooEarly


class Compiled(NamedTuple):
    arguments: Arguments
    state: ModuleState
    program: Program
    host: HostCopy
    output_structure: Any


class DeviceCopy:
    _user_model: nn.Module
    _options: Options
    _training: bool
    _optimizer: torch.optim.Optimizer
    _sent_settings: list[dict[str, Any]]  # The optimiser's, when it was last given to the executor.

    def __init__(self) -> None:
        self._compiled: Compiled | None = None
        self._attached = False
        self._seen_weight_changes = 0
        self._state_to_restore: dict[str, Tensor] | None = None
        self._fused_micro_batches: int | None = None

    @property
    def _executable(self) -> Compiled | None:
        """Programs test this for whether the model is compiled."""
        return self._compiled

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def isAttachedToDevice(self) -> bool:
        return self._attached

    def attachToDevice(self) -> None:
        compiled = self._require_compiled("attachToDevice")
        if self._attached:
            raise Error("Device is already attached to this model.")
        if self._options.connection_type is ConnectionType.Never:
            raise AssertionError("This model is for an offline device (ConnectionType.Never): it can only compile().")
        self.copyWeightsToDevice()
        if self._state_to_restore:
            if self._training:  # First, so that it cannot undo the restoring.
                self._send_loaded_optimizer_state(compiled.program)
            device_state.write(compiled.program, compiled.state, self._state_to_restore)
            self._state_to_restore = None
        self._attached = True

    def detachFromDevice(self) -> None:
        compiled = self._require_compiled("detachFromDevice")
        if not self._attached:
            raise Error("Device is not attached to this model.")
        compiled.host.refresh()
        compiled.program.release_unchanging_state()
        self._attached = False

    def copyWeightsToDevice(self) -> None:
        """Send the module's weights. Progress on the device that has not been read back is lost."""
        compiled = self._require_compiled("copyWeightsToDevice")
        compiled.host.discard()
        compiled.program.write_state(compiled.state.tensors())
        self._seen_weight_changes = _wrapping.weight_changes.get(self._user_model, 0)

    def copyWeightsToHost(self) -> None:
        compiled = self._require_compiled("copyWeightsToHost")
        compiled.host.mark_stale()
        compiled.host.refresh()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether the module was behind the device."""
        return self._compiled is not None and self._compiled.host.refresh()

    def copyNamedBuffersToDevice(self) -> None:
        """Send only the buffers that `Options.updatableNamedBuffers` lists."""
        compiled = self._require_compiled("copyNamedBuffersToDevice")
        if not self._options.updatable_named_buffers:
            raise Error("No named buffers are marked as updatable. List them in Options.updatableNamedBuffers().")
        tensors = compiled.state.tensors()
        for index in map(compiled.state.buffer_index, self._options.updatable_named_buffers):
            compiled.program.write_tensor(index, tensors[index])

    def load_state_dict(self, state_dict: dict[str, Tensor], strict: bool = True) -> Any:
        result = self._user_model.load_state_dict(state_dict, strict)
        if self._compiled:
            self.copyWeightsToDevice()
        if self._training:
            _wrapping.note_new_weights(self._user_model)
        return result

    def _device_state(self, copy: bool = True) -> dict[str, Tensor]:
        """All that decides later bits, beyond the module's `state_dict`. PopTorch has no such call."""
        if self._state_to_restore or not self._compiled:
            return dict(self._state_to_restore or {})
        if self._training:
            self._send_loaded_optimizer_state(self._compiled.program)
        return device_state.read(self._compiled.program, self._compiled.state, self._attached, copy)

    def _restore_device_state(self, state: dict[str, Tensor], fused_micro_batches: int | None) -> None:
        """Go on from a `_device_state()`, once compiled and attached. PopTorch has no such call."""
        if self._compiled:
            raise Error("The device's state can be restored only before the model is compiled.")
        self._state_to_restore, self._fused_micro_batches = dict(state), fused_micro_batches

    def _send_loaded_optimizer_state(self, program: Program) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer._saved_state is not None and program.updater:
            with torch.inference_mode(False):
                program.updater.write_state(optimizer._saved_state)
            if optimizer._has_loaded_settings:
                self._sent_settings = OptimizerSettings(optimizer).groups
                program.updater.settings.update_variables(self._sent_settings)
            optimizer._saved_state, optimizer._has_loaded_settings = None, False

    def _require_compiled(self, method: str) -> Compiled:
        if not self._compiled:
            raise TooEarly(
                f"{method}() needs a compiled model, but this one has not been compiled or has been destroyed. "
                "Call the model, or compile(), first."
            )
        return self._compiled
