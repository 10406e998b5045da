"""The parts of `poptorch.Options`, such as `Training` and `Precision`. The classes have the SDK's documented names."""

from __future__ import annotations

import os
from typing import Any

import torch

from ipu_core.formats import Emulation

from .. import strict
from ._logging import logger
from ._popart_options import PARTIALS, _PopartOptions
from ._settings import Settings, member_of, of_type
from ._stages.parts import Spread
from .enums import MeanReductionStrategy, ReductionType


class _TrainingOptions(Settings):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart = popart_options
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    @property
    def automatic_loss_scaling(self) -> bool:
        return self._popart._flag("automaticLossScalingSettings.enabled")

    def gradientAccumulation(self, gradient_accumulation: int) -> _TrainingOptions:
        return self._set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> _TrainingOptions:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "accumulationAndReplicationReductionType takes poptorch.ReductionType.Mean or "
                f"poptorch.ReductionType.Sum, not {reduction_type!r}"
            )
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> _TrainingOptions:
        strategy = member_of(MeanReductionStrategy, "mean_reduction_strategy", mean_reduction_strategy)
        return self._set(meanAccumulationAndReplicationReductionStrategy=strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> _TrainingOptions:
        self._popart.set("automaticLossScalingSettings.enabled", enabled)
        return self

    def setConvolutionDithering(self, enabled: bool) -> _TrainingOptions:
        had_half_partials = self._popart.options.get("convolutionOptions", {}).get("partialsType") == "half"
        self._popart.set("convolutionOptions", {"enableConvDithering": enabled})
        if had_half_partials:
            logger.warning(
                "setConvolutionDithering replaces all of convolutionOptions, as it does in the SDK, so convolutions "
                "are back to float partials. Call Precision.setPartialsType() last to keep half ones."
            )
        return self


class _PrecisionOptions(Settings):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart = popart_options
        self._emulation: Emulation | None = None
        super().__init__()

    def _emulate(self, emulation: Emulation) -> _PrecisionOptions:
        """Use formats that the IPU lacks. PopTorch has no such call."""
        return self._set_private("_emulation", emulation)

    @property
    def stochastic_rounding(self) -> bool:
        return self._popart._flag("enableStochasticRounding")

    @property
    def floating_point_exceptions(self) -> bool:
        return self._popart._flag("enableFloatingPointChecks")

    @property
    def partials_type(self) -> torch.dtype:
        """That of matrix products."""
        return PARTIALS[self._popart.options.get("partialsTypeMatMuls", "float")]

    @property
    def convolution_partials_type(self) -> torch.dtype:
        return PARTIALS[self._popart.options.get("convolutionOptions", {}).get("partialsType", "float")]

    def enableStochasticRounding(self, enabled: bool) -> _PrecisionOptions:
        self._popart.set("enableStochasticRounding", enabled)
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> _PrecisionOptions:
        self._popart.set("enableFloatingPointChecks", of_type(bool, "enableFloatingPointExceptions", enabled))
        return self

    def setPartialsType(self, dtype: torch.dtype) -> _PrecisionOptions:
        if dtype not in PARTIALS.values():
            raise ValueError(f"Partials must be torch.float or torch.half in setPartialsType, not {dtype!r}")
        name = "half" if dtype == torch.half else "float"
        self._popart.set("partialsTypeMatMuls", name).set("convolutionOptions", {"partialsType": name})
        return self

    def halfFloatCasting(self, half_float_casting: Any) -> _PrecisionOptions:
        logger.warning("Precision.halfFloatCasting is deprecated and does nothing: a mix is always promoted.")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> _PrecisionOptions:
        if not isinstance(value, bool):
            strict.breach("option type", ValueError(f"runningStatisticsAlwaysFloat takes a bool, not {value!r}"))
        logger.warning("Precision.runningStatisticsAlwaysFloat is deprecated and does nothing.")
        return self


class _DistributedOptions(Settings):
    _spread = Spread()

    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def _spread_stages(self, spread: Spread) -> _DistributedOptions:
        """Run the stages in several processes, which count as one in `numProcesses`. PopTorch has no such call."""
        self.checkIsFrozen()
        vars(self)["_spread"] = spread
        return self

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> _DistributedOptions:
        return self._set(distributed_process_id=process_id, num_distributed_processes=num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> _DistributedOptions:
        return self.configureProcessId(
            int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        )

    def disable(self) -> _DistributedOptions:
        return self.configureProcessId(0, 1)


class TensorLocationSettings(Settings):
    """Where a kind of tensor is kept. It changes memory use on an IPU, never a result."""

    def useOnChipStorage(self, use: bool | None = True) -> TensorLocationSettings:
        """None leaves it to the compiler."""
        if use is not None:
            return self._switch("onChip", use)
        self.deleteIfExists("onChip")
        return self

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        return self._switch("useReplicatedTensorSharding", use)

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        return self._switch("useIOTilesToLoad", use)

    def useIOTilesToStore(self, use: bool = True) -> TensorLocationSettings:
        return self._switch("useIOTilesToStore", use)

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        return self._set(minElementsForOffChip=_recorded(int, "minElementsForOffChip", min_elements))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        name = "minElementsForReplicatedTensorSharding"
        return self._set(**{name: _recorded(int, name, min_elements)})

    def _switch(self, name: str, use: bool) -> TensorLocationSettings:
        return self._set(**{name: int(_recorded(bool, name, use))})


class _TensorLocationOptions(Settings):
    def numIOTiles(self, num_tiles: int) -> _TensorLocationOptions:
        num_tiles = _recorded(int, "numIOTiles", num_tiles)
        if num_tiles % 2 or not 32 <= num_tiles <= 192:
            error = AssertionError(f"numIOTiles must be an even number from 32 to 192, not {num_tiles}")
            if num_tiles:
                raise error
            strict.breach("no IO tiles", error)
        return self._set(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("location_activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("location_weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("location_optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("location_accumulator", location)

    def _locate(self, name: str, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._set(**{name: of_type(TensorLocationSettings, name, location).toDict()})


class _JitOptions(Settings):
    def traceModel(self, trace_model: bool) -> _JitOptions:
        if trace_model:
            raise ValueError("Jit.traceModel(True) is no longer supported: PopTorch does not use torch.jit.trace.")
        logger.warning("Jit.traceModel is deprecated and does nothing.")
        return self


def _recorded(kind: type, name: str, value: Any) -> Any:
    """A value of another type changes no result here, so only strict mode refuses it."""
    if not isinstance(value, kind):
        error = AssertionError(f"Option {name} must be of type {kind.__name__}, but got {value!r}")
        strict.breach("option type", error)
    return kind(value or 0)
