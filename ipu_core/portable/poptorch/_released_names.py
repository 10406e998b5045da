"""Names of options that the SDK lacks or only reads, but that programs written for our first release may use."""

from __future__ import annotations

from typing import Any, Callable

_LOCATIONS = {"activations": "activation", "weights": "weight", "optimizer": "optimizer", "accumulators": "accumulator"}
# From a key of `.hardware` to the SDK's key for that value.
_HARDWARE = {
    "on_chip": "onChip",
    "replicated_tensor_sharding": "useReplicatedTensorSharding",
    "io_tiles_to_load": "useIOTilesToLoad",
    "io_tiles_to_store": "useIOTilesToStore",
    "min_elements_for_off_chip": "minElementsForOffChip",
    "min_elements_for_replicated_tensor_sharding": "minElementsForReplicatedTensorSharding",
    "io_tiles": "numIOTiles",
    "stable_norm": "enableStableNorm",
    "cache_path": "cachePath",
    "log_cycle_count": "instrumentWithHardwareCycleCounter",
    **{name: f"location_{theirs}" for name, theirs in _LOCATIONS.items()},
    **{name: name for name in ("ipu_version", "ipu_id", "model_name", "log_dir", "sync_pattern", "max_repeat_logs")},
}


def _hardware(values: dict[str, Any]) -> dict[str, Any]:
    found = {name: values[theirs] for name, theirs in _HARDWARE.items() if theirs in values}
    return {name: _hardware(value) if name in _LOCATIONS else value for name, value in found.items()}


def _hardware_of_options(options: Any) -> dict[str, Any]:
    popart, shares = options._popart.options, options.available_memory_proportion
    return {
        **_hardware({**options._values, **popart}),
        "available_memory_proportion": {f"IPU{number}": share for number, share in shares.items()},
        "profile_dir": popart.get("engineOptions", {}).get("autoReport.directory"),
        "compilation_progress_bar": options._show_compilation_progress_bar,
        "location_excludes": options._source_location_excludes,
        "module_namescope": options._module_namescope_enabled,
        "relax_optimizer_checks": options._relax_optimizer_checks,
    }


def _hardware_of_training(training: Any) -> dict[str, Any]:
    convolutions = training._popart.options.get("convolutionOptions", {})
    return {"convolution_dithering": convolutions.get("enableConvDithering", False)}


def _calling(setter: str) -> Callable[[Any, Any], Any]:
    return lambda settings, value: getattr(settings, setter)(value)


# By class and name.
READERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("Options", "hardware"): _hardware_of_options,
    ("Options", "popart"): lambda options: options._popart.options,
    ("Options", "log_cycle_count"): lambda options: _hardware_of_options(options)["log_cycle_count"],
    ("Options", "relax_optimizer_checks"): lambda options: options._relax_optimizer_checks,
    ("_TrainingOptions", "hardware"): _hardware_of_training,
    ("_TrainingOptions", "mean_reduction_strategy"): lambda each: each.meanAccumulationAndReplicationReductionStrategy,
    ("TensorLocationSettings", "hardware"): lambda each: _hardware(each._values),
    ("_TensorLocationOptions", "hardware"): lambda each: _hardware(each._values),
}
WRITERS: dict[tuple[str, str], Callable[[Any, Any], Any]] = {
    ("Options", "execution_strategy"): _calling("setExecutionStrategy"),
    ("Options", "ipu_model"): _calling("useIpuModel"),
    ("Options", "log_cycle_count"): _calling("logCycleCount"),
    ("Options", "relax_optimizer_checks"): _calling("relaxOptimizerAttributesChecks"),
    ("Options", "updatable_named_buffers"): _calling("updatableNamedBuffers"),
    ("Options", "synthetic_data_mode"): lambda options, mode: options._popart.set("syntheticDataMode", mode),
    ("_TrainingOptions", "automatic_loss_scaling"): _calling("setAutomaticLossScaling"),
    ("_TrainingOptions", "mean_reduction_strategy"): _calling("setMeanAccumulationAndReplicationReductionStrategy"),
    ("_PrecisionOptions", "stochastic_rounding"): _calling("enableStochasticRounding"),
    ("_PrecisionOptions", "floating_point_exceptions"): _calling("enableFloatingPointExceptions"),
    ("_PrecisionOptions", "partials_type"): _calling("setPartialsType"),
    ("_DistributedOptions", "processId"): lambda each, value: each.configureProcessId(value, each.numProcesses),
    ("_DistributedOptions", "numProcesses"): lambda each, value: each.configureProcessId(each.processId, value),
}


def find(table: dict[tuple[str, str], Any], settings: Any, name: str) -> Any:
    return next((table[each.__name__, name] for each in type(settings).__mro__ if (each.__name__, name) in table), None)


class Values(dict):
    """What `toDict` gives. A key that it lacks may still be the name of one of these parts' attributes."""

    def __init__(self, values: dict[str, Any], parts: tuple[Any, ...]) -> None:
        super().__init__(values)
        self._parts = parts

    def __missing__(self, key: str) -> Any:
        for part in self._parts:
            if isinstance(key, str) and hasattr(part, key) and not callable(getattr(part, key)):
                return getattr(part, key)
        raise KeyError(key)
