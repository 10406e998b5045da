"""The fields of `IPUConfig` that tune hardware or the compiler, and change no emulated result."""

from __future__ import annotations

import enum
from typing import Any


class SelectionOrder(enum.Enum):
    AUTO = 0
    ZIGZAG = 1
    SNAKE = 2
    HOOF = 3


class SchedulingAlgorithm(enum.Enum):
    CHOOSE_BEST = 0
    CLUSTERING = 1
    POST_ORDER = 2
    LOOK_AHEAD = 3
    SHORTEST_PATH = 4


class MergeRemoteBuffersBehaviour(enum.Enum):
    MERGE = 0
    NO_MERGING = 1
    IF_BENEFICIAL = 2


# By path, each with its default.
HARDWARE_FIELDS: dict[str, Any] = {
    "allow_recompute": False,
    "compilation_poplar_options": {},
    "gcl_poplar_options": {},
    "selection_order": SelectionOrder.AUTO,
    "serialization_output_folder": "",
    "device_connection.version": "",
    "device_connection.enable_remote_buffers": False,
    "experimental.always_rearrange_copies_on_the_host": False,
    "experimental.enable_remote_buffer_embedding": False,
    "io_tiles.num_io_tiles": 0,
    "io_tiles.place_ops_on_io_tiles": False,
    "io_tiles.available_memory_proportion": 0.9,
    "ipu_model.compile_ipu_code": True,
    "ipu_model.tiles_per_ipu": 0,
    "ipu_model.version": "ipu2",
    "matmuls.clear_pass_type": False,
    "norms.use_stable_statistics": False,
    "optimizations.math.fast": False,
    "optimizations.math.dot_strength": True,
    "optimizations.combine_embedding_lookups": False,
    "optimizations.combine_matmuls": False,
    "optimizations.enable_fast_math": False,
    "optimizations.enable_gather_simplifier": True,
    "optimizations.enable_graph_outlining": True,
    "optimizations.maximum_cross_replica_sum_buffer_size": 0,
    "optimizations.maximum_inter_ipu_copies_buffer_size": 0,
    "optimizations.maximum_reduce_many_buffer_size": 0,
    "optimizations.maximum_reduce_scatter_buffer_size": 0,
    "optimizations.maximum_send_recv_cluster_size": 0,
    "optimizations.merge_infeed_io_copies": True,
    "optimizations.merge_remote_buffers": MergeRemoteBuffersBehaviour.IF_BENEFICIAL,
    "optimizations.minimum_remote_tensor_size": 128,
    "optimizations.prefetch_data_streams": True,
    "pooling.poplar_options": {},
    "scheduling.algorithm": SchedulingAlgorithm.CHOOSE_BEST,
    "scheduling.maximum_scheduler_lookahead_depth": 5,
    "scheduling.maximum_scheduler_search_space_size": 64,
    "slices.poplar_options": {},
}
