"""`poptorch.Options` and its parts."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from ._logging import logger
from ._settings import Settings
from ._strategies import ExecutionStrategy, PipelinedExecution
from .enums import ConnectionType, MeanReductionStrategy, OutputMode, ReductionType


class _TrainingOptions(Settings):
    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            mean_reduction_strategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
            hardware={},
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> _TrainingOptions:
        return self._set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> _TrainingOptions:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"The reduction must be ReductionType.Mean or .Sum, not {reduction_type!r}")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> _TrainingOptions:
        return self._set(mean_reduction_strategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> _TrainingOptions:
        return self._set(automatic_loss_scaling=enabled)

    def setConvolutionDithering(self, enabled: bool) -> _TrainingOptions:
        return self._record(convolution_dithering=enabled)


class _PrecisionOptions(Settings):
    def __init__(self) -> None:
        super().__init__(stochastic_rounding=False, partials_type=torch.float, floating_point_exceptions=False)

    def enableStochasticRounding(self, enabled: bool) -> _PrecisionOptions:
        return self._set(stochastic_rounding=enabled)

    def enableFloatingPointExceptions(self, enabled: bool) -> _PrecisionOptions:
        return self._set(floating_point_exceptions=enabled)

    def setPartialsType(self, dtype: torch.dtype) -> _PrecisionOptions:
        if dtype not in (torch.float, torch.half):
            raise ValueError(f"Partials must be torch.float or torch.half, not {dtype!r}")
        return self._set(partials_type=dtype)

    def halfFloatCasting(self, half_float_casting: Any) -> _PrecisionOptions:
        logger.warning("Precision.halfFloatCasting is deprecated and does nothing.")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> _PrecisionOptions:
        logger.warning("Precision.runningStatisticsAlwaysFloat is deprecated and does nothing.")
        return self


class _DistributedOptions(Settings):
    def __init__(self) -> None:
        super().__init__(processId=0, numProcesses=1)
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> _DistributedOptions:
        return self._set(processId=process_id, numProcesses=num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> _DistributedOptions:
        return self.configureProcessId(
            int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        )

    def disable(self) -> _DistributedOptions:
        return self.configureProcessId(0, 1)


class TensorLocationSettings(Settings):
    """Where a kind of tensor is kept. It changes memory use on an IPU, never a result."""

    def __init__(self) -> None:
        super().__init__(hardware={})

    def useOnChipStorage(self, use: bool = True) -> TensorLocationSettings:
        return self._record(on_chip=use)

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        return self._record(replicated_tensor_sharding=use)

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        return self._record(io_tiles_to_load=use)

    def useIOTilesToStore(self, use: bool = True) -> TensorLocationSettings:
        return self._record(io_tiles_to_store=use)

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        return self._record(min_elements_for_off_chip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        return self._record(min_elements_for_replicated_tensor_sharding=min_elements)


class _TensorLocationOptions(Settings):
    def __init__(self) -> None:
        super().__init__(hardware={})

    def numIOTiles(self, num_tiles: int) -> _TensorLocationOptions:
        if num_tiles != 0 and (num_tiles % 2 or not 32 <= num_tiles <= 192):
            raise AssertionError(f"numIOTiles must be 0, or even and from 32 to 192, not {num_tiles}")
        return self._record(io_tiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._record(activations=location.hardware)

    def setWeightLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._record(weights=location.hardware)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._record(optimizer=location.hardware)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._record(accumulators=location.hardware)


class Options(Settings):
    """How a model runs. Setters chain, and values read back under snake_case names.

    Options that only tune the hardware are recorded in `hardware`.
    """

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
            ipu_model=False,
            hardware={},
            Training=_TrainingOptions(),
            Precision=_PrecisionOptions(),
            Distributed=_DistributedOptions(),
            TensorLocations=_TensorLocationOptions(),
        )

    def clone(self) -> Options:
        """A copy that is not frozen."""
        return copy.deepcopy(self)

    def deviceIterations(self, device_iterations: int) -> Options:
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        if output_mode is OutputMode.EveryN:
            if not isinstance(output_return_period, int) or output_return_period < 1:
                raise AssertionError(f"OutputMode.EveryN needs a positive period, not {output_return_period}")
            self._set(output_return_period=output_return_period)
        elif output_return_period is not None:
            logger.warning("output_return_period applies only to OutputMode.EveryN.")
        return self._set(output_mode=output_mode)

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
            if not key.startswith("IPU"):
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
        return self._record(log_dir=log_dir)

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        return self._record(compilation_progress_bar=show)
