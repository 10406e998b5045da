"""What sort of operation a node is."""

from __future__ import annotations

import tensorflow as tf

from .._marks import GATHER
from .graph import Node

# Given half operands, these only move, choose or negate values.
_EXACT = {
    "Abs", "BatchToSpaceND", "BroadcastTo", "CheckNumerics", "ClipByValue", "ConcatV2", "Const", "DepthToSpace",
    "DynamicPartition", "DynamicStitch", "Empty", "EnsureShape", "ExpandDims", "Fill", "GatherNd", "GatherV2",
    "MatrixBandPart", "Max", "MaxPool", "MaxPool3D", "MaxPoolV2", "Maximum", "Min", "Minimum", "MirrorPad", "Neg",
    "OneHot", "OnesLike", "Pack", "Pad", "PadV2", "Relu", "Relu6", "Relu6Grad", "ReluGrad", "Reshape", "ReverseV2",
    "Roll", "Select", "SelectV2", "Sign", "Slice", "SpaceToBatchND", "SpaceToDepth", "Split", "SplitV", "Squeeze",
    "StridedSlice", "StridedSliceGrad", "Tile", "TopKV2", "Transpose", "Unpack", "ZerosLike", GATHER,
}  # fmt: skip
_WRITERS = (
    "AssignVariableOp",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceApply",
    "ResourceScatter",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
)
_OPAQUE = (tf.resource, tf.variant, tf.string)

SHAPES = ("Shape", "ShapeN", "Size", "Rank")
# The stateful random operations that follow the IPU's seed, and the stateless ones that replace them.
RANDOM = {
    "Multinomial": "StatelessMultinomial",
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


def writes_variables(node: Node) -> bool:
    return node.kind.startswith(_WRITERS)


def updates_half_variables(node: Node) -> bool:
    """Whether it does arithmetic on half variables, in place."""
    writes = writes_variables(node) and node.kind != "AssignVariableOp"
    return writes and not node.scope.host and any(each.dtype == tf.half for each in node.inputs)


def exchanges_stored_values(node: Node) -> bool:
    """Whether its halves go to or come from a variable, a queue, a list or the host, which hold real ones."""
    if node.scope.host or node.kind in RANDOM:
        return bool(node.scope.host)
    opaque = any(each.dtype in _OPAQUE for each in (*node.inputs, *node.outputs))
    return opaque or node.op._is_stateful or node.kind in ("Bitcast", "PyFuncStateless")


def computes(node: Node) -> bool:
    """Whether its results can leave the grid of their dtype."""
    return node.kind not in _EXACT and not node.blocks and not exchanges_stored_values(node)


def rounds(node: Node) -> bool:
    return updates_half_variables(node) or (any(each.dtype == tf.half for each in node.outputs) and computes(node))
