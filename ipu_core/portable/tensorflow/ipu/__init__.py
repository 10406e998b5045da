"""`tensorflow.python.ipu`, emulated."""

from . import (
    config,
    cross_replica_ops,
    gradient_accumulation,
    ipu_compiler,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_strategy,
    loops,
    optimizers,
    pipelining_ops,
    scopes,
    utils,
)

__all__ = [
    "config",
    "cross_replica_ops",
    "gradient_accumulation",
    "ipu_compiler",
    "ipu_infeed_queue",
    "ipu_outfeed_queue",
    "ipu_strategy",
    "loops",
    "optimizers",
    "pipelining_ops",
    "scopes",
    "utils",
]
