"""`PoplarExecutor`: a module wrapped for training or inference."""

from __future__ import annotations

import copy
import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..device import get_device
from . import _hooks, optim
from ._arguments import Arguments
from ._compiler.trace import trace
from ._host_copy import HostCopy
from ._logging import logger
from ._module_state import ModuleState
from ._nested import fill
from ._optimizer_settings import OptimizerSettings, check_optimizer
from ._runtime import device_state
from ._runtime.program import Program, Training
from ._runtime.updater import Updater
from .enums import ConnectionType
from .options import Options
from .poptorch_core import Error

# How often training has changed each module's weights, by which an inference executor sees that it is behind.
_weight_changes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class _Compiled(NamedTuple):
    arguments: Arguments
    state: ModuleState
    program: Program
    host: HostCopy
    output_structure: Any


class _Unwrap:
    """The `destroy()` that a module gains while it is wrapped for training. Its copies are not wrapped."""

    def __init__(self, executor: PoplarExecutor | None = None) -> None:
        self.executor = executor

    def __call__(self) -> None:
        if self.executor:
            self.executor.destroy()
            self.executor._unwrap()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unwrap, ()


class PoplarExecutor:
    """Compiles on the first call, and holds its own copy of the weights. Unknown attributes are the module's."""

    def __init__(
        self,
        model: nn.Module,
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        options = options or Options()
        _check_options(options, training)
        options._freeze()
        self._options = options.clone()
        self._options._freeze()
        self._model = model
        self._snapshot = copy.copy(model)  # Fixes the top module's flags, and shares all that is below it.
        self._training = training
        self._compiled: _Compiled | None = None
        self._attached = False
        self._seen_weight_changes = 0
        self._saved_optimizer_state: dict[str, Tensor] | None = None
        self._state_to_restore: dict[str, Tensor] | None = None
        self._fused_micro_batches: int | None = None
        if training:
            self._optimizer = optimizer or optim.SGD(model.parameters(), lr=0.01)
            check_optimizer(self._optimizer)
            self._wrap()

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if "_model" not in self.__dict__ or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __reduce__(self) -> Any:
        raise Error("The portable PopTorch cannot copy or pickle an executor. Use its .model instead.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled = self._compiled or self._compile(args, kwargs)
        inputs = compiled.arguments.tensors_of(args, kwargs)
        if not self._attached:
            self.attachToDevice()
        if self._training:
            self._send_loaded_optimizer_state(compiled.program)
            self._note_new_weights()
            compiled.host.mark_stale()
        elif self._seen_weight_changes != _weight_changes.get(self._model, 0):
            self.copyWeightsToDevice()
        outputs = compiled.program.run(inputs)
        for output in outputs:
            # The empty state keeps our function out of files that outputs are saved to.
            vars(output).update(backward=_refuse_backward, __getstate__=dict)
        return fill(compiled.output_structure, outputs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for a full-size batch, without running it."""
        if self._compiled:
            logger.warning("The model is already compiled, so compile() does nothing.")
        else:
            self._compile(args, kwargs)

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def isAttachedToDevice(self) -> bool:
        return self._attached

    def attachToDevice(self) -> None:
        compiled = self._require_compiled("attachToDevice")
        if self._attached:
            raise Error("The model is already attached to the device.")
        if self._options.connection_type is ConnectionType.Never:
            raise AssertionError("This model is for an offline target (ConnectionType.Never): it cannot run.")
        self.copyWeightsToDevice()
        if self._state_to_restore:
            self._send_loaded_optimizer_state(compiled.program)  # First, so that it cannot undo the restoring.
            device_state.write(compiled.program, compiled.state, self._state_to_restore)
            self._state_to_restore = None
        self._attached = True

    def detachFromDevice(self) -> None:
        compiled = self._require_compiled("detachFromDevice")
        if not self._attached:
            raise Error("The model is not attached to the device.")
        compiled.host.refresh()
        self._attached = False

    def copyWeightsToDevice(self) -> None:
        """Send the module's weights. Progress on the device that has not been read back is lost."""
        compiled = self._require_compiled("copyWeightsToDevice")
        compiled.host.discard()
        compiled.program.write_state(compiled.state.tensors())
        self._seen_weight_changes = _weight_changes.get(self._model, 0)

    def copyWeightsToHost(self) -> None:
        compiled = self._require_compiled("copyWeightsToHost")
        compiled.host.mark_stale()
        compiled.host.refresh()

    def load_state_dict(self, state_dict: dict[str, Tensor], strict: bool = True) -> Any:
        result = self._model.load_state_dict(state_dict, strict)
        if self._compiled:
            self.copyWeightsToDevice()
        if self._training:
            self._note_new_weights()
        return result

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Send the optimiser's current settings. Until then, changes to it have no effect."""
        if not self._training:
            raise Error("Only a training model has an optimiser.")
        if optimizer is not self._optimizer:
            check_optimizer(optimizer)
        updater = self._compiled and self._compiled.program.updater
        if updater:
            updater.settings.update(OptimizerSettings(optimizer))
            _expose_state(optimizer, updater)
        self._optimizer = optimizer

    def destroy(self) -> None:
        """Save the weights and the optimiser's state, and drop the compiled program."""
        if not self._compiled:
            return
        self._compiled.host.refresh()
        if self._compiled.program.updater:
            self._send_loaded_optimizer_state(self._compiled.program)
            state = self._compiled.program.updater.read_state()
            if isinstance(self._optimizer, optim.Optimizer):
                self._optimizer._saved_state, self._optimizer._read_device_state = state, None
            else:
                self._saved_optimizer_state = state
        self._compiled, self._attached = None, False
        self._unwrap()

    def _runtime_state(self) -> dict[str, Any]:
        """What decides a run's bits beyond its options. PopTorch has no such call."""
        return {"fused_micro_batches": self._compiled.program.fused} if self._compiled else {}

    def _device_state(self) -> dict[str, Tensor]:
        """All that decides later bits, beyond the module's `state_dict`. PopTorch has no such call."""
        if self._state_to_restore or not self._compiled:
            return dict(self._state_to_restore or {})
        if self._training:
            self._send_loaded_optimizer_state(self._compiled.program)
        return device_state.read(self._compiled.program, self._compiled.state, self._attached)

    def _restore_device_state(self, state: dict[str, Tensor], fused_micro_batches: int | None) -> None:
        """Go on from a `_device_state()`, once compiled and attached. PopTorch has no such call."""
        if self._compiled:
            raise Error("The device's state can be restored only before the model is compiled.")
        self._state_to_restore, self._fused_micro_batches = dict(state), fused_micro_batches

    def _numerics_stats(self) -> list[dict[str, float]]:
        """What float16 rounding did in each update of the last call. PopTorch has no such call."""
        return self._compiled.program.statistics if self._compiled else []

    def _compile(self, args: Any, kwargs: Any) -> _Compiled:
        options, device = self._options, get_device()
        factors = (
            options.device_iterations,
            options.Training.gradient_accumulation,
            options.replication_factor,
        )
        if min(factors) < 1:
            raise Error(f"deviceIterations, gradientAccumulation and replicationFactor must be positive: {factors}.")
        count = factors[0] * factors[1] * factors[2]
        arithmetic = "deviceIterations ({}) x gradientAccumulation ({}) x replicationFactor ({}) = {}"
        if self._training and not self._wraps():
            self._wrap()
        _hooks.run(_hooks.before_compile)
        with torch.inference_mode(False):
            signature = inspect.signature(self._snapshot.forward)
            arguments = Arguments(signature, args, kwargs, count, arithmetic.format(*factors, count))
            state = ModuleState(self._model)
            traced = trace(self._snapshot, state, arguments, options, self._training)
            training = self._training_setup(state, traced.trained) if self._training else None
            program = Program(traced, options, training, device, self._fused_micro_batches)
            if program.updater:
                _expose_state(self._optimizer, program.updater)
                if self._saved_optimizer_state:
                    program.updater.write_state(self._saved_optimizer_state)
        host = HostCopy(state, program.read_state)
        self._compiled = _Compiled(arguments, state, program, host, traced.output_structure)
        if options.connection_type is ConnectionType.Always:
            self.attachToDevice()
        _hooks.run(_hooks.after_compile)
        return self._compiled

    def _training_setup(self, state: ModuleState, trained: list[int]) -> Training:
        tensors = state.tensors()
        settings = OptimizerSettings(self._optimizer)
        return Training({state.names[i]: tensors[i] for i in trained}, settings, settings.compile(self._optimizer))

    def _send_loaded_optimizer_state(self, program: Program) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer._saved_state is not None and program.updater:
            with torch.inference_mode(False):
                program.updater.write_state(optimizer._saved_state)
            optimizer._saved_state = None

    def _note_new_weights(self) -> None:
        _weight_changes[self._model] = _weight_changes.get(self._model, 0) + 1

    def _require_compiled(self, method: str) -> _Compiled:
        if not self._compiled:
            raise Error(f"{method}() needs a compiled model. Call the model, or compile(), first.")
        return self._compiled

    def _wraps(self) -> bool:
        return _training_executor(self._model) is self

    def _wrap(self) -> None:
        if _training_executor(self._model):
            raise RuntimeError("This module is already wrapped by trainingModel. Call its destroy() first.")
        vars(self._model)["destroy"] = _Unwrap(self)

    def _unwrap(self) -> None:
        if self._wraps():
            del vars(self._model)["destroy"]


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise Error("backward() cannot be called on an executor's output: a training model runs it on the device.")


def _training_executor(model: nn.Module) -> PoplarExecutor | None:
    return getattr(vars(model).get("destroy"), "executor", None)


def _expose_state(optimizer: torch.optim.Optimizer, updater: Updater) -> None:
    if isinstance(optimizer, optim.Optimizer):
        optimizer._read_device_state = updater.read_state


def _check_options(options: Options, training: bool) -> None:
    accumulation = options.Training.gradient_accumulation
    if not training and accumulation != 1:
        raise Error(f"Inference needs Options.Training.gradientAccumulation(1), but it is {accumulation}.")
    if training and options.Distributed.numProcesses > 1:
        raise Error(
            f"The portable PopTorch trains in one process, but the options name {options.Distributed.numProcesses}. "
            "Use Options.replicationFactor() instead, and Options.Distributed.disable()."
        )


def _unwrapped(model: nn.Module | PoplarExecutor) -> nn.Module:
    return model.model if isinstance(model, PoplarExecutor) else model


def trainingModel(
    model: nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Wrap a module whose `forward` computes a loss. Each call runs forward, backward and the update."""
    return PoplarExecutor(_unwrapped(model), options, training=True, optimizer=optimizer)


def inferenceModel(model: nn.Module | PoplarExecutor, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(_unwrapped(model), options, training=False)
