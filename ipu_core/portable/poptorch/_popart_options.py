"""`Options._Popart`: PopART's session options, by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ._logging import logger

if TYPE_CHECKING:
    from .options import Options

_PARTIALS = {"half": torch.half, "float": torch.float}
# Keys that bear on results, but that only their setters change.
_SETTERS = {
    "accumulationAndReplicationReductionType": "Training.accumulationAndReplicationReductionType",
    "accumulationFactor": "Training.gradientAccumulation",
    "globalReplicationFactor": "replicationFactor",
    "replicatedGraphCount": "replicationFactor",
}


class PopartOptions:
    """A view of an `Options`. Every key is recorded, and one that is another name for an option sets that too."""

    def __init__(self, owner: Options) -> None:
        self._owner = owner

    @property
    def options(self) -> dict[str, Any]:
        return self._owner.popart

    def set(self, key: str, value: Any) -> PopartOptions:
        owner, precision = self._owner, self._owner.Precision
        if key == "enableStochasticRounding":
            precision.enableStochasticRounding(bool(value))
        elif key == "enableFloatingPointChecks":
            precision.enableFloatingPointExceptions(bool(value))
        elif key == "partialsTypeMatMuls":
            convolutions = precision.convolution_partials_type or precision.partials_type
            precision._set(partials_type=_partials(value), convolution_partials_type=convolutions)
        elif key == "convolutionOptions":
            precision._set(convolution_partials_type=_partials(value.get("partialsType", "float")))
        elif key == "syntheticDataMode":
            if value not in range(4):
                raise ValueError(f"syntheticDataMode must be a popart.SyntheticDataMode, not {value!r}")
            owner._set(synthetic_data_mode=value)
        elif key == "automaticLossScalingSettings.enabled":
            owner.Training.setAutomaticLossScaling(bool(value))
        elif key.startswith("automaticLossScalingSettings."):
            logger.warning(f"{key} is not emulated: automatic loss scaling keeps its default settings.")
        elif key in _SETTERS:
            logger.warning(f"{key} has no effect here. Use Options.{_SETTERS[key]}().")
        elif isinstance(value, dict) and "partialsType" in value:
            logger.warning(f"The partialsType of {key} has no effect here. Use Options.Precision.setPartialsType().")
        owner._set(popart={**self.options, key: value})
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> PopartOptions:
        return self.set("engineOptions", dict(engine_options))

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> PopartOptions:
        return self.set("patterns", dict(patterns)).set("patterns_level", level)


def _partials(name: str) -> torch.dtype:
    if name not in _PARTIALS:
        raise ValueError(f'Partials must be "half" or "float", not {name!r}')
    return _PARTIALS[name]
