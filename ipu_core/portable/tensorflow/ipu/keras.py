"""`keras.ipu`, which older releases had as `ipu.keras`."""

from .._keras.stages import (
    FunctionalLayerPipelineStageAssignment,
    PipelineStage,
    SequentialLayerPipelineStageAssignment,
)

__all__ = ["FunctionalLayerPipelineStageAssignment", "PipelineStage", "SequentialLayerPipelineStageAssignment"]
