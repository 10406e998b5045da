"""`poptorch.Options`, and the classes that its setters take."""

from __future__ import annotations

import copy
import os
from typing import Any, ClassVar, Sequence

import torch

from .. import strict
from . import _option_files
from ._annotations import Attribute
from ._logging import logger
from ._option_files import ConfigFileError
from ._option_groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PrecisionOptions,
    _recorded,
    _TensorLocationOptions,
    _TrainingOptions,
)
from ._popart_options import _PopartOptions
from ._released_names import Values
from ._settings import Settings, member_of, of_type
from ._strategies import (
    ExecutionStrategy,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from .enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

__all__ = [
    "Attribute",
    "BlockId",
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]


BlockId = str

_PARTS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")
_PROFILING = ("debug.allowOutOfMemory", "autoReport.directory", "autoReport.all")


class Options(Settings):
    """How a model runs. Setters chain, and values read back under the SDK's names."""

    _UNSET: ClassVar[dict[str, Any]] = {"model_name": "", "random_seed": None}

    def __init__(self) -> None:
        self._popart = _PopartOptions()
        self._training = _TrainingOptions(self._popart)
        self._precision = _PrecisionOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._jit = _JitOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._source_location_excludes = ["install/poptorch", "site-packages/torch", "site-packages/poptorch"]
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        super().__init__(
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=OutputMode.Default,
            output_return_period=1,
            connection_type=ConnectionType.Always,
            sync_pattern=SyncPattern.Full,
            available_memory_proportion={},
        )
        if os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(os.environ["POPTORCH_CACHE_DIR"])
        if os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            _option_files.apply_json(self, os.environ["POPTORCH_DEFAULT_OPTIONS"], "POPTORCH_DEFAULT_OPTIONS")

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    @property
    def execution_strategy(self) -> ExecutionStrategy:
        return self._execution_strategy

    @property
    def ipu_model(self) -> bool:
        """Whether `useIpuModel`, or else the environment, asks for Graphcore's simulator."""
        asked = "1" in map(os.environ.get, ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
        return self._values.get("use_model", asked)

    @property
    def synthetic_data_mode(self) -> int:
        """As in `popart.SyntheticDataMode`."""
        return self._popart.options.get("syntheticDataMode", 0)

    @property
    def updatable_named_buffers(self) -> Sequence[str]:
        return self._popart.options.get("updatableNamedBuffers", [])

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Options:
        """Run a file that has one call of a setter on each line. It is Python code, as in the SDK."""
        _option_files.apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Options:
        """Call setters from a JSON object of dotted names, each with an argument or a list of them."""
        _option_files.apply_json(self, string, "The options' JSON")
        return self

    def clone(self) -> Options:
        """A copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        """All that the SDK would hand to its compiler."""
        if self.defaultOutputMode():
            error = AssertionError("toDict() needs an output mode. Call outputMode(), or use an executor's options.")
            strict.breach("options without an output mode", error)
        merged = {**self._execution_strategy.backendOptions(), **self._popart.options}
        for part in (self, self._training, self._distributed, self._tensor_locations):
            merged.update(part._values)
        return Values(merged, (self, self._training, self._precision, self._distributed))

    def deviceIterations(self, device_iterations: int) -> Options:
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        _check_period(member_of(OutputMode, "output_mode", output_mode), output_return_period)
        if output_return_period and output_mode is not OutputMode.EveryN:
            logger.info(f"output_return_period is ignored under {output_mode!r}: it is for OutputMode.EveryN.")
        return self._set(output_mode=output_mode, output_return_period=output_return_period or 1)

    def defaultOutputMode(self) -> bool:
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> None:
        """Keep a tensor of `getTensorNames()` from each call. As in the SDK, frozen options take this too."""
        if output_mode is not None:
            _check_period(member_of(OutputMode, "output_mode", output_mode), output_return_period)
        period = output_return_period if output_mode is OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Options:
        """Give each micro batch to a group of replicas: neighbours, or with `Orthogonal` ones at a stride."""
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(f"input_group_type cannot be {getattr(input_group_type, 'name', input_group_type)}")
        if of_type(int, "input_group_size", input_group_size) < 1:
            raise ValueError(f"An input group has at least one replica, not {input_group_size}")
        if self.replication_factor % input_group_size:
            strict.breach("input group", _uneven_groups(input_group_size, self.replication_factor))
        return self._set(input_group_size=input_group_size, input_cgt=input_group_type)

    def enableSyntheticData(self, enabled: object) -> Options:
        """Replace the inputs by normal noise, so that outputs mean nothing."""
        return self._set_popart(syntheticDataMode=2 if enabled else 0)

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Options:
        """Name the buffers that `copyNamedBuffersToDevice()` sends."""
        if isinstance(buffers, str):
            raise AssertionError(f"updatableNamedBuffers takes a list of names, not {buffers!r}")
        return self._set_popart(updatableNamedBuffers=list(buffers))

    def randomSeed(self, random_seed: int) -> Options:
        """Seed the device, and torch on the host too."""
        self._set(random_seed=of_type(int, "random_seed", random_seed))
        torch.manual_seed(self.random_seed)
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        return self._set(broadcast_buffers=broadcast_buffers)

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Options:
        return self._set_private("_execution_strategy", of_type(ExecutionStrategy, "execution_strategy", strategy))

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        return self._set(auto_round_num_ipus=auto_round_num_ipus)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        return self._set(connection_type=member_of(ConnectionType, "connection_type", connection_type))

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        return self.connectionType(ConnectionType.Never)._set(ipu_version=ipu_version)

    def useIpuModel(self, use_model: bool) -> Options:
        return self._set(use_model=of_type(bool, "use_model", use_model))

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Options:
        for key in available_memory_proportion:
            error = AssertionError(f"Invalid key {key!r}: each must name an IPU, such as 'IPU0'")
            if not str(key).startswith("IPU"):
                raise error
            if not key[3:].strip().isdigit():
                strict.breach("memory proportion", error)
        by_number = {int(key[3:]): x for key, x in available_memory_proportion.items() if key[3:].strip().isdigit()}
        return self._set(available_memory_proportion=by_number)

    def enableStableNorm(self, enabled: bool) -> Options:
        return self._set_popart(enableStableNorm=enabled)

    def enableExecutableCaching(self, path: str | None) -> Options:
        return self._set_popart(**{} if path is None else {"cachePath": path}, enableEngineCaching=path is not None)

    def enableProfiling(self, profile_dir: str | None = None) -> Options:
        if any(name in os.environ.get("POPLAR_ENGINE_OPTIONS", "") for name in _PROFILING):
            logger.warning("POPLAR_ENGINE_OPTIONS has profiling settings, by which enableProfiling is overridden.")
        profiling = dict(zip(_PROFILING, ("true", profile_dir or ".", "true")))
        return self._set_popart(engineOptions={**self._popart.options.get("engineOptions", {}), **profiling})

    def useIpuId(self, ipu_id: int) -> Options:
        return self._set(ipu_id=_recorded(int, "ipu_id", ipu_id))

    def modelName(self, name: str) -> Options:
        return self._set(model_name=name)

    def logDir(self, log_dir: str) -> Options:
        return self._set(log_dir=os.fspath(log_dir))

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        return self._set_private("_show_compilation_progress_bar", show)

    def syncPattern(self, sync_pattern: SyncPattern) -> Options:
        return self._set(sync_pattern=member_of(SyncPattern, "sync_pattern", sync_pattern))

    def maxRepeatLogs(self, max_lines: int | None) -> Options:
        return self._set(max_repeat_logs=2**64 - 1 if max_lines is None else _recorded(int, "maxRepeatLogs", max_lines))

    def sourceLocationExcludes(self, excludes: list[str]) -> Options:
        return self._set_private("_source_location_excludes", list(excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Options:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    def logCycleCount(self, log_cycle_count: bool) -> Options:
        return self._set_popart(instrumentWithHardwareCycleCounter=log_cycle_count)

    def disableModuleNamescope(self) -> Options:
        return self._set_private("_module_namescope_enabled", False)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Options:
        return self._set_private("_relax_optimizer_checks", relax)

    def _set_popart(self, **values: Any) -> Options:
        for key, value in values.items():
            self._popart.set(key, value)
        return self

    def _shown(self) -> dict[str, Any]:
        return {**self._values, **{part: getattr(self, part) for part in _PARTS}}

    def _input_micro_batches(self) -> int:
        """How many micro batches one call takes from the host."""
        groups, remainder = divmod(self.replication_factor, self.input_group_size)
        if remainder:
            raise _uneven_groups(self.input_group_size, self.replication_factor)
        return self.device_iterations * self.Training.gradient_accumulation * groups


def _uneven_groups(size: int, replicas: int) -> ValueError:
    rule = "cannot be larger than" if size > replicas else "must be a factor of"
    return ValueError(
        f"inputReplicaGrouping({size}) must divide replicationFactor({replicas}), which is to be set first: "
        f"input_group_size {rule} replication_factor."
    )


def _check_period(mode: OutputMode, period: int | None) -> None:
    if mode is OutputMode.EveryN and (not isinstance(period, int) or period < 1):
        raise AssertionError(f"OutputMode.EveryN needs a positive period as its output_return_period, not {period}")
