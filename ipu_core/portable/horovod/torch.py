"""`horovod.torch` for a group of one process, in which every collective gives back what it was given."""

from __future__ import annotations

import enum
from typing import Any

from torch import Tensor

from ..launch import require_one_process


class _Reduction(enum.Enum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = _Reduction
_initialized = False


def init(comm: Any = None) -> None:
    global _initialized
    require_one_process("horovod.torch")
    _initialized = True


def shutdown() -> None:
    global _initialized
    _initialized = False


def is_initialized() -> bool:
    return _initialized


def size() -> int:
    _check()
    return 1


def rank() -> int:
    _check()
    return 0


local_size = cross_size = size
local_rank = cross_rank = join = rank


def barrier() -> None:
    _check()


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: _Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    _check()
    if average is not None and op is not None:
        raise ValueError("allreduce takes either average or op, not both.")
    scale = prescale_factor * postscale_factor
    return tensor.clone() if scale == 1 else (tensor * scale).to(tensor.dtype)


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    tensor.detach().copy_(allreduce(tensor.detach(), *args, **kwargs))
    return tensor


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    _check()
    return tensor.clone() if tensor.dim() else tensor.reshape(1).clone()


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    _check()
    return [obj]


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    return broadcast_(tensor, root_rank).clone()


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    _check(root_rank)
    return tensor


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    _check(root_rank)
    return obj


def broadcast_parameters(params: Any, root_rank: int) -> None:
    _check(root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int) -> None:
    _check(root_rank)


def DistributedOptimizer(
    optimizer: Any, named_parameters: Any = None, *, backward_passes_per_step: int = 1, op: _Reduction = Average
) -> Any:
    """There are no other gradients to reduce with, so it is the optimiser itself."""
    _check()
    return optimizer


def _check(root_rank: int = 0) -> None:
    if not _initialized:
        raise ValueError("Horovod has not been initialized. Call hvd.init() first.")
    if root_rank != 0:
        raise ValueError(f"There is one process, so root_rank must be 0, not {root_rank}.")
