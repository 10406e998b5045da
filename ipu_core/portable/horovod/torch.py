"""`horovod.torch`, over whichever processes a launcher started. Its collectives carry no gradient."""

from __future__ import annotations

import contextlib
import enum
import pickle
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from ipu_core import processes
from ipu_core.processes.group import Group

from ..absent import absent_from

__getattr__ = absent_from("horovod.torch")


class _Reduction(enum.Enum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = _Reduction
_OVER_GATHERED = {Min: torch.amin, Max: torch.amax, Product: torch.prod}
_initialized = False


def init(comm: Any = None) -> None:
    global _initialized
    if processes.join().size > 1 and comm is not None:
        raise NotImplementedError("ipu-core's Horovod has one group, of all the processes. Leave comm out.")
    _initialized = True


def shutdown() -> None:
    global _initialized
    _initialized = False


def is_initialized() -> bool:
    return _initialized


def size() -> int:
    return _group().size


def rank() -> int:
    return _group().rank


def local_size() -> int:
    return _group().local_size


def local_rank() -> int:
    return _group().local_rank


def cross_size() -> int:
    return len(_hosts_with_this_local_rank())


def cross_rank() -> int:
    return _hosts_with_this_local_rank().index(_group().hosts[rank()])


def join() -> int:
    if size() > 1:
        raise NotImplementedError("ipu-core's Horovod has no join(): give every process the same number of steps.")
    return 0


def barrier() -> None:
    _group().barrier()


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: _Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    group = _group()
    if average is not None and op is not None:
        raise ValueError("allreduce takes either average or op, not both.")
    op = _supported(op or (Average if average in (None, True) else Sum))
    result = _scaled(tensor.clone(), prescale_factor)
    if group.size > 1 and op in _OVER_GATHERED:
        result = _OVER_GATHERED[op](group.gather(result), 0).to(tensor)  # type: ignore[operator]
    elif group.size > 1:
        result = result.detach()
        group.sum_([result])
        if op is Average:
            result = torch.div(result, group.size, rounding_mode=None if result.is_floating_point() else "trunc")
    return _scaled(result, postscale_factor)


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    tensor.detach().copy_(allreduce(tensor.detach(), *args, **kwargs))
    return tensor


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """The first dimension may differ between processes."""
    group, rows = _group(), torch.atleast_1d(tensor)
    if group.size == 1:
        return rows.clone()
    lengths = group.gather(torch.tensor(len(rows))).tolist()
    padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
    return torch.cat([each[:length] for each, length in zip(group.gather(padded), lengths)]).to(tensor.device)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    if size() == 1:
        return [obj]
    return [pickle.loads(each) for each in _group().gather_bytes(pickle.dumps(obj))]


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    return broadcast_(tensor.clone(), root_rank)


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    _group(root_rank).broadcast_([tensor], root_rank)
    return tensor


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    return allgather_object(obj if _group(root_rank).rank == root_rank else None)[root_rank]


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Takes a `state_dict()`, or parameters with or without their names."""
    listed = [params[name] for name in sorted(params)] if isinstance(params, Mapping) else params
    _group(root_rank).broadcast_([each[1] if isinstance(each, tuple) else each for each in listed], root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int) -> None:
    if _group(root_rank).size > 1:
        state = broadcast_object(optimizer.state_dict(), root_rank)
        if rank() != root_rank:
            optimizer.load_state_dict(state)


def DistributedOptimizer(
    optimizer: Any, named_parameters: Any = None, *, backward_passes_per_step: int = 1, op: _Reduction = Average
) -> Any:
    """The optimiser itself, which now reduces its gradients as it steps, however many passes made them."""
    group, is_skipping = _group(), False
    if _supported(op) in _OVER_GATHERED and group.size > 1:
        raise ValueError(f"Gradients are reduced by Average or Sum, not {op.name}.")

    def synchronize() -> None:
        if group.size == 1 or is_skipping:
            return
        trained = [each for part in optimizer.param_groups for each in part["params"] if each.requires_grad]
        for parameter in (each for each in trained if each.grad is None):
            parameter.grad = torch.zeros_like(parameter)
        group.sum_([parameter.grad for parameter in trained])
        for parameter in trained if op is Average else ():
            parameter.grad /= group.size

    @contextlib.contextmanager
    def skip_synchronize() -> Iterator[None]:
        nonlocal is_skipping
        is_skipping = True
        try:
            yield
        finally:
            is_skipping = False

    def before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args[1:], *kwargs.values()))):
            raise NotImplementedError("ipu-core's Horovod takes no closure: call backward() before step().")
        synchronize()

    if group.size > 1:
        optimizer.register_step_pre_hook(before_step)
    vars(optimizer).update(synchronize=synchronize, skip_synchronize=skip_synchronize)
    return optimizer


def _group(root_rank: int = 0) -> Group:
    if not _initialized:
        raise ValueError("Horovod has not been initialized. Call hvd.init() first.")
    group = processes.current()
    if not 0 <= root_rank < group.size:
        raise ValueError(f"root_rank must be below the number of processes, {group.size}, but is {root_rank}.")
    return group


def _hosts_with_this_local_rank() -> list[str]:
    hosts = _group().hosts
    return [host for host in dict.fromkeys(hosts) if hosts.count(host) > local_rank()]


def _supported(op: _Reduction) -> _Reduction:
    if op is Adasum and size() > 1:
        raise NotImplementedError("ipu-core's Horovod has no Adasum. Use Average or Sum.")
    return op


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)
