"""`Options._Popart`: PopART's session options, by name. Many of PopTorch's own setters store their values here."""

from __future__ import annotations

import difflib
from typing import Any

import torch

from .. import strict
from ._logging import logger
from ._settings import Freezable, of_type

PARTIALS = {"half": torch.half, "float": torch.float}

# These take effect in the emulation.
_EMULATED_FLAGS = (
    "automaticLossScalingSettings.enabled",
    "enableFloatingPointChecks",
    "enableStochasticRounding",
    "groupNormStridedChannelGrouping",
)
_EMULATED = (
    *_EMULATED_FLAGS,
    "convolutionOptions",
    "partialsTypeMatMuls",
    "syntheticDataMode",
    "updatableNamedBuffers",
)

# These change an IPU's results and not ours, so each warns with its remedy.
_BY_SETTER = {
    "Training.gradientAccumulation": ("accumulationFactor", "enableGradientAccumulation"),
    "Training.accumulationAndReplicationReductionType": ("accumulationAndReplicationReductionType",),
    "replicationFactor": ("enableReplicatedGraphs", "replicatedGraphCount"),
    "Distributed.configureProcessId": (
        "enableDistributedReplicatedGraphs",
        "globalReplicaOffset",
        "globalReplicationFactor",
    ),
}
_NOT_EMULATED = {
    **{key: f"Use Options.{setter}()." for setter, keys in _BY_SETTER.items() for key in keys},
    "batchSerializationSettings.factor": "A micro batch always runs whole.",
    "enableNonStableSoftmax": "Softmax always subtracts the largest value first.",
    "meanAccumulationAndReplicationReductionStrategy": "A half accumulator always keeps a running mean.",
}
_LOSS_SCALING = "automaticLossScalingSettings."
_ENGINE_ARITHMETIC = (
    "debug.floatPointOpException",
    "debug.nanOverflowMode",
    "prng.enableStochasticRounding",
    "prng.seed",
)

# These only tune memory, speed, logs and files. Torch's variance is the stable one, whatever enableStableNorm says.
_HARDWARE = """
    aliasZeroCopy autoRecomputation bufferingDepthMap cachePath compileEngine constantWeights
    createHostTransferableTensorWithOffset createImplicitPipeliningFwdOnlyProgram customCodeletCompileFlags
    customCodelets decomposeGradSum defaultBufferingDepth defaultPrefetchBufferingDepth delayVarUpdates
    disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams dotChecks dotOpNames
    enableConstantFoldingOfMultipleConsumers enableEfficientOverlapIOTopoCons enableEngineCaching enableExplicitIR
    enableExplicitMainLoops enableFullyConnectedPass enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
    enableMergeExchange enableOutlining enableOutliningCopyCostPruning enablePipelining enablePrefetchDatastreams
    enableSerializedMatmuls enableStableNorm enableSupportedDataTypeCasting enableVariablesCaching engineOptions
    ensureFp32LossScaleTensor explicitRecomputation exportPoplarComputationGraph exportPoplarVertexGraph finalDotOp
    firstDotOp gclOptions groupHostSync hardwareInstrumentations instrumentWithHardwareCycleCounter kahnTieBreaker
    logDir looseThresholdAtPeak lstmOptions matmulOptions mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles
    opxAliasChecking opxModifyChecking outlineSequenceBreakCost outlineThreshold patterns patterns_level
    prefetchBufferingDepthMap rearrangeAnchorsOnHost rearrangeStreamsOnHost reportOptions saveInitializersToFile
    scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs serializedPoprithmsShiftGraphsDir
    stashAllTensorsInferencePipeline strictOpVersions subgraphCopyingStrategy swapLimitScheduler
    throwIfLog2ScaleTensorNotInRange timeLimitScheduler transitiveClosureOptimizationThreshold
    useHostCopyOps useLoopCandidateCreator virtualGraphMode virtualGraphSplitRatios
""".split()  # noqa: SIM905
_HARDWARE_GROUPS = (
    "accumulateOuterFragmentSettings.",
    "autodiffSettings.",
    "batchSerializationSettings.",
    "executionPhaseSettings.",
    "replicatedCollectivesSettings.",
)


class _PopartOptions(Freezable):
    def __init__(self) -> None:
        self.options: dict[str, Any] = {"instrumentWithHardwareCycleCounter": False, "rearrangeAnchorsOnHost": False}

    def set(self, key: str, value: Any) -> _PopartOptions:
        self.checkIsFrozen()
        _check(key, value)
        caveat = _caveat(key, value)
        if caveat:
            logger.warning(caveat)
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> _PopartOptions:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> _PopartOptions:
        patterns, level = of_type(dict, "patterns", patterns), of_type(int, "level", level)
        return self.set("patterns_level", level).set("patterns", patterns)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.options.items())})"

    def _flag(self, key: str) -> bool:
        return bool(self.options.get(key))


def _check(key: str, value: Any) -> None:
    if key in _EMULATED_FLAGS and value not in (False, True):
        strict.breach("option type", AssertionError(f"Option {key} must be of type bool, but got {value!r}"))
    if key == "syntheticDataMode" and value not in range(4):
        raise ValueError(f"syntheticDataMode must be a popart.SyntheticDataMode, not {value!r}")
    if key in ("partialsTypeMatMuls", "convolutionOptions"):
        name = value if key == "partialsTypeMatMuls" else of_type(dict, key, value).get("partialsType", "float")
        if name not in PARTIALS:
            raise ValueError(f'Partials must be "half" or "float", not {name!r}')


def _caveat(key: str, value: Any) -> str | None:
    """Why this setting may not do here what it does on an IPU."""
    if key in _EMULATED:
        return None
    if key in _NOT_EMULATED:
        return f"{key} has no effect here. {_NOT_EMULATED[key]}"
    if key.startswith(_LOSS_SCALING):
        return f"{key} has no effect here: automatic loss scaling keeps its default settings."
    if isinstance(value, dict) and "partialsType" in value:
        return f"The partialsType of {key} has no effect here. Use Options.Precision.setPartialsType()."
    arithmetic = [name for name in _ENGINE_ARITHMETIC if name in value] if key == "engineOptions" else []
    if arithmetic:
        return f"The engine option {arithmetic[0]} has no effect here. Use Options.Precision and Options.randomSeed()."
    if key in _HARDWARE or key.startswith(_HARDWARE_GROUPS):
        return None
    nearest = difflib.get_close_matches(key, [*_EMULATED, *_NOT_EMULATED, *_HARDWARE], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"Unknown PopART option {key!r}. It has no effect here, and the SDK may refuse it.{hint}"
