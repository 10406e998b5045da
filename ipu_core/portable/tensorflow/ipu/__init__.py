"""`tensorflow.python.ipu`, emulated."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...absent import absent_from
from . import (
    config,
    cross_replica_ops,
    distributed,
    gradient_accumulation,
    ipu_compiler,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_strategy,
    keras,
    loops,
    ops,
    optimizers,
    pipelining_ops,
    scopes,
    utils,
)

# The SDK spreads over many modules what we keep in three. Each of them is both `ipu.NAME` and `ipu.PARENT.NAME`.
_SUBMODULES = {
    ops: {
        "embedding_ops": ["embedding_lookup"],
        "functional_ops": ["outlined_function"],
        "internal_ops": ["print_tensor", "remap"],
        "nn_ops": ["gelu", "hard_sigmoid", "softmax", "stable_softmax", "swish"],
        "normalization_ops": ["group_norm", "instance_norm", "layer_norm"],
        "rand_ops": ["dropout"],
        "replication_ops": ["replication_index"],
    },
    distributed: {
        "host_collective_ops": ["allgather", "allreduce", "broadcast"],
        "popdist_strategy": ["PopDistStrategy"],
    },
    optimizers: {
        "cross_replica_optimizer": ["CrossReplicaOptimizer"],
        "gradient_accumulation_optimizer": [
            "CrossReplicaGradientAccumulationOptimizer",
            "CrossReplicaGradientAccumulationOptimizerV2",
            "GradientAccumulationOptimizer",
            "GradientAccumulationOptimizerV2",
            "GradientAccumulationReductionMethod",
        ],
        "ipu_optimizer": ["IpuOptimizer"],
        "map_gradient_optimizer": ["MapGradientOptimizer"],
        "sharded_optimizer": ["ShardedOptimizer"],
    },
}
# Whole modules of the SDK that need it.
_REFUSED = ("custom_ops", "dataset_benchmark", "ipu_estimator", "ipu_pipeline_estimator", "ipu_run_config", "serving")

outlined_function = ops.outlined_function
__getattr__ = absent_from("tensorflow.python.ipu", "docs/tensorflow.md")


def _place(parent: ModuleType, name: str, module: ModuleType) -> None:
    vars(parent).setdefault("__path__", [])  # So that Python looks for submodules in it.
    vars(parent)[name] = sys.modules[f"{parent.__name__}.{name}"] = module


def _new_module(name: str, **contents: Any) -> ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(f"{__name__}.{name}", None))
    vars(module).update(contents)
    _place(sys.modules[__name__], name, module)
    return module


def _refusal(module: str) -> Any:
    def refuse(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotImplementedError(f"ipu.{module}.{name} is not emulated. It needs Graphcore's SDK.")

    return refuse


def _lay_out() -> None:
    for parent, modules in _SUBMODULES.items():
        for name, contents in modules.items():
            _place(parent, name, _new_module(name, **{each: getattr(parent, each) for each in contents}))
    _place(ops, "cross_replica_ops", cross_replica_ops)
    _place(ops, "pipelining_ops", pipelining_ops)
    for name in _REFUSED:
        _new_module(name, __getattr__=_refusal(name))


_lay_out()

__all__ = [
    "config",
    "cross_replica_ops",
    "distributed",
    "gradient_accumulation",
    "ipu_compiler",
    "ipu_infeed_queue",
    "ipu_outfeed_queue",
    "ipu_strategy",
    "keras",
    "loops",
    "ops",
    "optimizers",
    "outlined_function",
    "pipelining_ops",
    "scopes",
    "utils",
]
