"""The SDK runs compile hooks while it is tracing, and while it holds the lock of the executable cache."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipu_core import processes

from ... import strict
from .._nested import tensors_in
from ..options import Options
from ..poptorch_core import Error
from .devices import Places

_COLLECTIVES = ("barrier", "broadcast_", "gather", "sum_")
_REMEDY = "Call compile() yourself, and do that before or after it."


@contextlib.contextmanager
def as_while_tracing(options: Options) -> Iterator[None]:
    holds_lock = options.Distributed.numProcesses > 1 and options._Popart.options.get("cachePath")
    with _refusing_collectives() if holds_lock else contextlib.nullcontext(), _TensorsOnIpu():
        yield


class _TensorsOnIpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._places = Places()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, places = kwargs or {}, self._places
        operands: list[Tensor] = tensors_in((args, kwargs))
        if places.moves_to_host(func, args, kwargs) or places.stray(func, operands) is not None:
            problem = "Illegal move to CPU: a tensor that a compile hook makes is on the IPU, as tracing is still on."
            strict.breach("tensor in a hook", Error(f"{problem} {_REMEDY}"))
        result = func(*args, **kwargs)
        places.put(tensors_in(result), places.of_result(func, args, kwargs, operands))
        return result


@contextlib.contextmanager
def _refusing_collectives() -> Iterator[None]:
    group = processes.current()

    def checked(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            problem = "A compile hook waits for the other processes, which wait for the executable cache: a deadlock."
            strict.breach("collective in a hook", Error(f"{problem} {_REMEDY}"))
            return collective(*args, **kwargs)

        return call

    vars(group).update({name: checked(getattr(group, name)) for name in _COLLECTIVES})
    try:
        yield
    finally:
        for name in _COLLECTIVES:
            del vars(group)[name]
