"""`poptorch.Options`, and the classes that its setters take."""

from __future__ import annotations

import copy
import os
from typing import Any, ClassVar, NamedTuple, Sequence

import torch

from . import _option_files
from ._logging import logger
from ._option_files import ConfigFileError
from ._option_groups import (
    DistributedOptions,
    JitOptions,
    PrecisionOptions,
    TensorLocationOptions,
    TensorLocationSettings,
    TrainingOptions,
)
from ._popart_options import PopartOptions
from ._settings import Settings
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


class Anchor(NamedTuple):
    tensor: str
    output_mode: OutputMode | None  # None follows the model's.
    output_return_period: int


class Options(Settings):
    """How a model runs. Setters chain, and values read back under snake_case names.

    Options that only tune the hardware are recorded in `hardware`.
    """

    _RECORDED: ClassVar[dict[str, Any]] = {
        "available_memory_proportion": {},
        "log_cycle_count": False,
        "log_dir": ".",
        "model_name": "",
        "relax_optimizer_checks": False,
        "sync_pattern": SyncPattern.Full,
    }

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            output_mode=OutputMode.Default,
            output_return_period=1,
            random_seed=None,
            broadcast_buffers=True,
            execution_strategy=PipelinedExecution(),
            auto_round_num_ipus=False,
            connection_type=ConnectionType.Always,
            ipu_model="1" in map(os.environ.get, ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")),
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            synthetic_data_mode=0,  # As in `popart.SyntheticDataMode`.
            anchored_tensors={},
            updatable_named_buffers=[],
            popart={},
            hardware={},
            Training=TrainingOptions(),
            Precision=PrecisionOptions(),
            Distributed=DistributedOptions(),
            TensorLocations=TensorLocationOptions(),
            Jit=JitOptions(),
        )
        if os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(os.environ["POPTORCH_CACHE_DIR"])
        if os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            _option_files.apply_json(self, os.environ["POPTORCH_DEFAULT_OPTIONS"], "POPTORCH_DEFAULT_OPTIONS")

    @property
    def _Popart(self) -> PopartOptions:
        return PopartOptions(self)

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

    def deviceIterations(self, device_iterations: int) -> Options:
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        _check_period(output_mode, output_return_period)
        if output_mode is OutputMode.EveryN:
            self._set(output_return_period=output_return_period)
        elif output_return_period is not None:
            logger.warning("output_return_period applies only to OutputMode.EveryN.")
        return self._set(output_mode=output_mode)

    def defaultOutputMode(self) -> bool:
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> None:
        """Keep a tensor of `getTensorNames()` from each call, for `getAnchoredTensor(short_name)`."""
        if not isinstance(output_mode, (OutputMode, type(None))):
            raise AssertionError(f"output_mode must be an OutputMode, but got {output_mode!r}")
        _check_period(output_mode, output_return_period)
        anchor = Anchor(long_name, output_mode, output_return_period)
        self._set(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Options:
        """Give each micro batch to a group of replicas: neighbours, or with `Orthogonal` ones at a stride."""
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(f"Input groups are CommGroupType.Consecutive or .Orthogonal, not {input_group_type!r}")
        if isinstance(input_group_size, int) and input_group_size < 1:
            raise ValueError(f"An input group has at least one replica, not {input_group_size}")
        return self._set(input_group_size=input_group_size, input_cgt=input_group_type)

    def enableSyntheticData(self, enabled: object) -> Options:
        """Replace the inputs by normal noise, so that outputs mean nothing."""
        return self._set(synthetic_data_mode=2 if enabled else 0)

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Options:
        """Name the buffers that `copyNamedBuffersToDevice()` sends."""
        return self._set(updatable_named_buffers=buffers if isinstance(buffers, str) else list(buffers))

    def randomSeed(self, random_seed: int) -> Options:
        """Seed the device, and torch on the host too."""
        if not isinstance(random_seed, int):
            raise AssertionError(f"Option random_seed must be of type int, but got {random_seed!r}")
        self._set(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        return self._set(broadcast_buffers=broadcast_buffers)

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Options:
        return self._set(execution_strategy=strategy)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        return self._set(auto_round_num_ipus=auto_round_num_ipus)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        return self._set(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        return self.connectionType(ConnectionType.Never)._record(ipu_version=ipu_version)

    def useIpuModel(self, use_model: bool) -> Options:
        return self._set(ipu_model=use_model)

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Options:
        for key in available_memory_proportion:
            if not str(key).startswith("IPU"):
                raise AssertionError(f"Keys must name an IPU, such as 'IPU0', not {key!r}")
        return self._record(available_memory_proportion=dict(available_memory_proportion))

    def enableStableNorm(self, enabled: bool) -> Options:
        # torch's variance is the stable one either way.
        return self._record(stable_norm=enabled)

    def enableExecutableCaching(self, path: str | None) -> Options:
        return self._record(cache_path=path)

    def enableProfiling(self, profile_dir: str | None = None) -> Options:
        return self._record(profile_dir=profile_dir or ".")

    def useIpuId(self, ipu_id: int) -> Options:
        return self._record(ipu_id=ipu_id)

    def modelName(self, name: str) -> Options:
        return self._record(model_name=name)

    def logDir(self, log_dir: str) -> Options:
        return self._record(log_dir=os.fspath(log_dir))

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        return self._record(compilation_progress_bar=show)

    def syncPattern(self, sync_pattern: SyncPattern) -> Options:
        return self._record(sync_pattern=sync_pattern)

    def maxRepeatLogs(self, max_lines: int | None) -> Options:
        return self._record(max_repeat_logs=max_lines)

    def appendToLocationExcludes(self, *excludes: str) -> Options:
        return self._record(location_excludes=[*self.hardware.get("location_excludes", ()), *excludes])

    def logCycleCount(self, log_cycle_count: bool) -> Options:
        return self._record(log_cycle_count=log_cycle_count)

    def disableModuleNamescope(self) -> Options:
        return self._record(module_namescope=False)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Options:
        return self._record(relax_optimizer_checks=relax)

    def _input_micro_batches(self) -> int:
        """How many micro batches one call takes from the host."""
        groups, remainder = divmod(self.replication_factor, self.input_group_size)
        if remainder:
            raise ValueError(
                f"inputReplicaGrouping({self.input_group_size}) must divide "
                f"replicationFactor({self.replication_factor})."
            )
        return self.device_iterations * self.Training.gradient_accumulation * groups


def _check_period(mode: OutputMode | None, period: int | None) -> None:
    if mode is OutputMode.EveryN and (not isinstance(period, int) or period < 1):
        raise AssertionError(f"OutputMode.EveryN needs a positive period, not {period}")
