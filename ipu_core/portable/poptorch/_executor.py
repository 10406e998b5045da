"""`PoplarExecutor`: a module wrapped for training or inference."""

from __future__ import annotations

import copy
import datetime
import inspect
import time
from typing import Any

import torch
from torch import Tensor, nn

from .. import strict
from ..device import get_device
from . import _hooks, _wrapping, optim
from ._arguments import Arguments, CompiledInputs
from ._blocks import module_repr
from ._compiler.trace import trace
from ._device_copy import Compiled, DeviceCopy
from ._hardware import HardwareMethods
from ._host_copy import HostCopy
from ._host_settings import without_host_settings
from ._logging import logger
from ._module_state import ModuleState
from ._nested import fill
from ._optimizer_checks import OptimizerChecks
from ._optimizer_settings import OptimizerSettings
from ._runtime.device_state import has_one_stream, read_random_state, write_random_state
from ._runtime.program import Program, Training
from ._runtime.replicas import training_group
from ._runtime.updater import Updater
from ._stages.program import StageProgram, Timed
from .enums import ConnectionType, OutputMode
from .options import Options
from .poptorch_core import BadArguments, Error, TooEarly


class PoplarExecutor(DeviceCopy, HardwareMethods):
    """Compiles on the first call, and holds its own copy of the weights. Unknown attributes are the module's."""

    def __init__(
        self,
        model: nn.Module,
        options: Options | None,
        training: bool,
        poptorch_version: Any = None,
        optimizer: Any = None,
        user_model: Any = None,
    ) -> None:
        """`model` is traced. `user_model`, if given, is the module that it is a shallow copy of."""
        if isinstance(poptorch_version, torch.optim.Optimizer) or isinstance(optimizer, nn.Module):
            optimizer, user_model, poptorch_version = poptorch_version, optimizer, user_model  # The version came last.
        options = options or Options()
        if not isinstance(model, nn.Module) or not isinstance(options, Options):
            raise BadArguments(
                "Invalid type: an executor takes a torch.nn.Module and poptorch.Options, but got a "
                f"{type(model).__name__} and a {type(options).__name__}"
            )
        _check_options(options, training)
        super().__init__()
        options._freeze()
        self._options = options.clone()
        if options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._options._freeze()
        self._user_model = model if user_model is None else user_model
        self._poptorch_version = poptorch_version
        self._model = _shallow_copy(model)  # Fixes the top module's flags, and shares all that is below it.
        self._training = training
        self._saved_optimizer_state: dict[str, Tensor] | None = None
        self._executable_inputs: CompiledInputs | None = None
        self._compile_seconds = 0.0
        self._optimizer = None  # type: ignore[assignment]
        if training:
            optimizer = optimizer or optim.SGD(model.parameters(), lr=0.01)
            self._optimizer_checks = OptimizerChecks(optimizer, self._options)
            self.setOptimizer(optimizer)
            _wrapping.wrap(self)

    @property
    def model(self) -> nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if "_user_model" not in self.__dict__ or name.startswith("__"):
            raise AttributeError(name)
        try:
            return getattr(self._user_model, name)
        except AttributeError as error:
            if hasattr(type(self._user_model), name):  # A property of the model failed.
                raise
            raise AttributeError(
                f"ipu-core's emulation of PoplarExecutor has no attribute {name!r}, and nor has the "
                f"{type(self._user_model).__name__} that it wraps. docs/compatibility.md lists what is emulated."
            ) from error

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles when it is first called, and goes on from where this executor is."""
        state = {**vars(self), "_compiled": None, "_attached": False, "_state_to_restore": self._device_state()}
        if self._compiled:
            state["_fused_micro_batches"] = self._compiled.program.fused
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._options._freeze()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled = self._compiled or self._compile(args, kwargs)
        inputs = compiled.arguments.tensors_of(args, kwargs)
        if not self._attached:
            self.attachToDevice()
        if self._training:
            self._send_loaded_optimizer_state(compiled.program)
            _wrapping.note_new_weights(self._user_model)
            compiled.host.mark_stale()
        elif self._seen_weight_changes != _wrapping.weight_changes.get(self._user_model, 0):
            self.copyWeightsToDevice()
        outputs = compiled.program.run(inputs)
        for output in outputs:
            # The empty state keeps our function out of files that outputs are saved to.
            vars(output).update(backward=_refuse_backward, __getstate__=dict)
        return fill(compiled.output_structure, outputs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for a full-size batch, without running it."""
        if self._compiled:
            logger.warning("The call to compile() is ignored: the model is already compiled.")
        else:
            self._compile(args, kwargs)

    def compilationTime(self) -> datetime.timedelta:
        """How long the emulation took to compile. It says nothing about Poplar's time."""
        self._require_compiled("compilationTime")
        if not self._options._show_compilation_progress_bar:
            strict.breach("compilation time", Error("compilationTime() needs Options.showCompilationProgressBar()."))
        return datetime.timedelta(seconds=self._compile_seconds)

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        return list(self._require_compiled("getTensorNames").program.anchors.available)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        anchors = self._require_compiled("getAnchoredTensor").program.anchors
        if short_name not in anchors.wanted:
            raise BadArguments(f"No tensor is anchored as {short_name!r}. anchorTensor gave {list(anchors.wanted)}.")
        if short_name not in anchors.values:
            raise TooEarly("getAnchoredTensor() reads the last call, but the model has not run.")
        return anchors.values[short_name]

    def getLatency(self) -> tuple[float, float, float]:
        """The least, greatest and mean seconds that emulating a device iteration took in the last call."""
        seconds = self._require_compiled("getLatency").program.iteration_seconds()
        if not seconds:
            raise TooEarly("getLatency() times the last call, but the model has not run.")
        return min(seconds), max(seconds), sum(seconds) / len(seconds)

    @property
    def rng_state(self) -> list[int]:
        """The seed, and then the state of the device's random generators, as 32-bit numbers."""
        return read_random_state(self._require_compiled("rng_state").program)

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        write_random_state(self._require_compiled("rng_state").program, state)

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Send the optimiser's current settings. Until then, changes to it have no effect."""
        if not self._training:
            raise Error("Only a training model has an optimiser.")
        if optimizer is not self._optimizer:
            self._optimizer_checks.check_new(optimizer)
        self._optimizer_checks.check_settings(optimizer, self.isCompiled())
        settings, former = OptimizerSettings(optimizer), self._optimizer
        updater = self._compiled and self._compiled.program.updater
        if updater:
            updater.settings.update(settings)
            if former is not optimizer and isinstance(former, optim.Optimizer):  # It keeps the state as it left it.
                former._saved_state, former._read_device_state = former._ipu_state(), None
            _expose_state(optimizer, updater)
        if isinstance(optimizer, optim.Optimizer):
            optimizer._has_loaded_settings = False
        self._optimizer, self._sent_settings = optimizer, settings.groups

    def destroy(self) -> None:
        """Save the weights and the optimiser's state, and drop the compiled program."""
        if not self._compiled:
            return
        self._compiled.host.refresh()
        if self._compiled.program.updater:
            self._send_loaded_optimizer_state(self._compiled.program)
            state = self._compiled.program.updater.read_state(copy=False)
            if isinstance(self._optimizer, optim.Optimizer):
                self._optimizer._saved_state, self._optimizer._read_device_state = state, None
            else:
                self._saved_optimizer_state = state
        self._compiled, self._attached, self._fused_micro_batches = None, False, None
        _wrapping.unwrap(self)

    def _runtime_state(self) -> dict[str, Any]:
        """What decides a run's bits beyond its options. PopTorch has no such call."""
        return {"fused_micro_batches": self._compiled.program.fused} if self._compiled else {}

    def _numerics_stats(self) -> list[dict[str, float]]:
        """What float16 rounding did in each update of the last call. PopTorch has no such call."""
        return self._compiled.program.statistics if self._compiled else []

    def _timed_passes(self) -> list[Timed]:
        """When this process's stages ran in the last step, if other processes have the rest."""
        return getattr(self._require_compiled("_timed_passes").program, "timed", [])

    def _compile(self, args: Any, kwargs: Any) -> Compiled:
        options, device, start = self._options, get_device(), time.perf_counter()
        count, arithmetic = _input_split(options)
        if self._training:
            _wrapping.wrap(self)
        with torch.inference_mode(False):
            signature = inspect.signature(self._model.forward)
            arguments = Arguments(signature, args, kwargs, count, arithmetic)
            self._executable_inputs = arguments.as_compiled
            state = ModuleState(self._model)
            for name in options.updatable_named_buffers:
                state.buffer_index(name)
            _hooks.run(_hooks.before_compile, options)
            try:
                with without_host_settings(torch.device("cpu"), tracing=True):
                    traced = trace(self._model, state, arguments, options, self._training)
            finally:
                if strict.is_on():  # The SDK runs these as tracing ends or fails, before Poplar compiles.
                    _hooks.run(_hooks.after_compile, options)
            training = self._training_setup(state, traced.trained) if self._training else None
            is_whole = options.Distributed.numProcesses == 1
            one_stream = is_whole and has_one_stream(self._state_to_restore or {})
            with without_host_settings(device):
                settings = (traced, options, training, device, self._fused_micro_batches, one_stream)
                is_spread = options.Distributed._spread.processes > 1
                program = StageProgram(state.tensors(), *settings) if is_spread else Program(*settings)
            if program.updater:
                _expose_state(self._optimizer, program.updater)
                if self._saved_optimizer_state:
                    program.updater.write_state(self._saved_optimizer_state)
        host = HostCopy(state, program.read_state)
        self._compiled = Compiled(arguments, state, program, host, traced.output_structure)
        self._compile_seconds = time.perf_counter() - start
        if options.connection_type is ConnectionType.Always:
            self.attachToDevice()
        if not strict.is_on():
            _hooks.run(_hooks.after_compile, options)
        return self._compiled

    def _training_setup(self, state: ModuleState, trained: list[int]) -> Training:
        tensors = state.tensors()
        settings = OptimizerSettings(self._optimizer)
        is_loaded = getattr(self._optimizer, "_has_loaded_settings", False)
        if (
            not is_loaded
            and len(settings.groups) == len(self._sent_settings)
            and settings.groups != self._sent_settings
        ):
            strict.warn_once(
                "Warning: the optimiser's settings changed after trainingModel() was given it, as making a scheduler "
                "may change them. As on an IPU, the earlier ones hold until setOptimizer() is called."
            )
            settings.update_variables(self._sent_settings)
        given = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
        others = [state.names[i] for i in trained if id(tensors[i]) not in given]
        if others:
            strict.warn_once(
                f"Warning: the optimiser was not given {others[0]} ({len(others)} such parameters in all), but "
                "PopTorch trains every parameter that requires grad, with the optimiser's defaults. "
                "To freeze them, call requires_grad_(False)."
            )
        return Training({state.names[i]: tensors[i] for i in trained}, settings, settings.compile(self._optimizer))


def _shallow_copy(module: nn.Module) -> nn.Module:
    for name, child in module.named_modules():
        if isinstance(child, torch.jit.ScriptModule):
            raise Error(f"{name or 'The model'} is TorchScript, which cannot be traced. Pass the original module.")
    if not nn.utils.parametrize.is_parametrized(module):
        return copy.copy(module)
    shallow = object.__new__(type(module))  # Torch refuses to copy these.
    vars(shallow).update(vars(module))
    return shallow


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise Error("backward() cannot be called explicitly on outputs: a trainingModel runs it on the device.")


def _expose_state(optimizer: torch.optim.Optimizer, updater: Updater) -> None:
    # The device does the stepping, so torch's schedulers, new and old, must not warn that none was done.
    vars(optimizer).update(_opt_called=True, _step_count=1)
    if isinstance(optimizer, optim.Optimizer):
        optimizer._read_device_state = updater.read_state


def _input_split(options: Options) -> tuple[int, str]:
    """Into how many micro batches an input is split, and why."""
    factors = options.device_iterations, options.Training.gradient_accumulation, options.replication_factor
    if min(factors) < 1:
        raise Error(f"deviceIterations, gradientAccumulation and replicationFactor must be positive: {factors}.")
    reason = "deviceIterations ({}) x gradientAccumulation ({}) x replicationFactor ({})".format(*factors)
    if options.input_group_size > 1:
        reason += f" / inputReplicaGrouping ({options.input_group_size})"
    count = options._input_micro_batches()
    return count, f"{reason} = {count}"


def _check_options(options: Options, training: bool) -> None:
    accumulation = options.Training.gradient_accumulation
    if not training and accumulation != 1:
        remedy = " To fill a pipeline, raise Options.deviceIterations." * options.execution_strategy._is_pipeline
        raise Error(f"An inferenceModel needs Options.Training.gradientAccumulation(1), not {accumulation}.{remedy}")
    if training:
        training_group(options)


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
