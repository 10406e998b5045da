"""A portable PopTorch: Graphcore's API and the IPU's rules, emulated on any torch device."""

from . import enums, ops, optim, options, poptorch_core
from ._dataloader import DataLoader
from ._executor import PoplarExecutor, inferenceModel, trainingModel
from ._hooks import registerPostCompileHook, registerPreCompileHook
from ._logging import logger
from ._prefetch import AsynchronousDataAccessor
from ._strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from .enums import (
    AutoStage,
    ConnectionType,
    DataLoaderMode,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    SharingStrategy,
)
from .ops import (
    BeginBlock,
    Block,
    BlockFunction,
    custom_op,
    for_loop,
    identity_loss,
    isRunningOnIpu,
    recomputationCheckpoint,
    removeBlocks,
)
from .options import Options, TensorLocationSettings
from .poptorch_core import Error

__all__ = [
    "AsynchronousDataAccessor",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "MeanReductionStrategy",
    "Options",
    "OutputMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "TensorLocationSettings",
    "custom_op",
    "enums",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "isRunningOnIpu",
    "logger",
    "ops",
    "optim",
    "options",
    "poptorch_core",
    "recomputationCheckpoint",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "trainingModel",
]
