"""The parts of `poptorch.Options`, such as `Training` and `Precision`."""

from __future__ import annotations

import os
from typing import Any

import torch

from ._logging import logger
from ._settings import Settings
from .enums import MeanReductionStrategy, ReductionType


class TrainingOptions(Settings):
    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            mean_reduction_strategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
            hardware={},
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> TrainingOptions:
        return self._set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> TrainingOptions:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"The reduction must be ReductionType.Mean or .Sum, not {reduction_type!r}")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> TrainingOptions:
        return self._set(mean_reduction_strategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> TrainingOptions:
        return self._set(automatic_loss_scaling=enabled)

    def setConvolutionDithering(self, enabled: bool) -> TrainingOptions:
        return self._record(convolution_dithering=enabled)


class PrecisionOptions(Settings):
    def __init__(self) -> None:
        super().__init__(
            stochastic_rounding=False,
            partials_type=torch.float,
            convolution_partials_type=None,  # None follows `partials_type`. Only `_Popart` sets them apart.
            floating_point_exceptions=False,
        )

    def enableStochasticRounding(self, enabled: bool) -> PrecisionOptions:
        return self._set(stochastic_rounding=enabled)

    def enableFloatingPointExceptions(self, enabled: bool) -> PrecisionOptions:
        return self._set(floating_point_exceptions=enabled)

    def setPartialsType(self, dtype: torch.dtype) -> PrecisionOptions:
        if dtype not in (torch.float, torch.half):
            raise ValueError(f"Partials must be torch.float or torch.half, not {dtype!r}")
        return self._set(partials_type=dtype, convolution_partials_type=None)

    def halfFloatCasting(self, half_float_casting: Any) -> PrecisionOptions:
        logger.warning("Precision.halfFloatCasting is deprecated and does nothing.")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> PrecisionOptions:
        logger.warning("Precision.runningStatisticsAlwaysFloat is deprecated and does nothing.")
        return self


class DistributedOptions(Settings):
    def __init__(self) -> None:
        super().__init__(processId=0, numProcesses=1)
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> DistributedOptions:
        return self._set(processId=process_id, numProcesses=num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> DistributedOptions:
        return self.configureProcessId(
            int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        )

    def disable(self) -> DistributedOptions:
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


class TensorLocationOptions(Settings):
    def __init__(self) -> None:
        super().__init__(hardware={})

    def numIOTiles(self, num_tiles: int) -> TensorLocationOptions:
        if num_tiles != 0 and (num_tiles % 2 or not 32 <= num_tiles <= 192):
            raise AssertionError(f"numIOTiles must be 0, or even and from 32 to 192, not {num_tiles}")
        return self._record(io_tiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._record(activations=location.hardware)

    def setWeightLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._record(weights=location.hardware)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._record(optimizer=location.hardware)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._record(accumulators=location.hardware)


class JitOptions(Settings):
    def traceModel(self, trace_model: bool) -> JitOptions:
        if trace_model:
            raise ValueError("Jit.traceModel(True) is no longer supported: PopTorch does not use torch.jit.trace.")
        logger.warning("Jit.traceModel is deprecated and does nothing.")
        return self
