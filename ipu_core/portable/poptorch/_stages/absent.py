"""Standing in for a weight that another process holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._compiler.graphs import aten
from ..poptorch_core import Error


class Absent(Tensor):
    """Has a shape and a dtype, so the model can be traced, but no memory. Writing does nothing, and reading fails."""

    weight_name: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, name: str, shape: torch.Size, dtype: torch.dtype) -> Absent:
        absent: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        absent.weight_name = name
        return absent

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, Absent) and func is aten.copy_.default:
            return first
        if isinstance(first, Absent) and func in (aten.detach.default, aten._to_copy.default):
            return Absent(first.weight_name, first.shape, (kwargs or {}).get("dtype") or first.dtype)
        given = torch.utils._pytree.tree_flatten((args, kwargs))[0]
        raise next(each for each in given if isinstance(each, Absent)).refusal()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self.refusal()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent({self.weight_name}, {tuple(self.shape)}, {self.dtype})"

    def refusal(self) -> Error:
        return Error(
            f"The weight {self.weight_name} is read in a process that does not hold it. With ipu.stage_processes "
            "above 1, each has only the weights that its own stages use in training. Read it from a checkpoint, or "
            "use ipu.stage_processes=1."
        )


class _Replaced(nn.Parameter):
    stand_in: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)


def redirect(parameter: Any, stand_in: Tensor) -> None:
    """Free a parameter. Whatever still refers to it, such as a plain list, gets the stand-in and not an empty sum."""
    parameter.data = torch.empty(0, dtype=parameter.dtype)
    parameter.stand_in, parameter.__class__ = stand_in, _Replaced


def is_absent(tensor: Tensor) -> bool:
    return isinstance(tensor, (Absent, _Replaced))
