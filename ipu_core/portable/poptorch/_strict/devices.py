"""Where the SDK would hold each tensor of a trace. In emulation they are all on the CPU."""

from __future__ import annotations

import enum
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

# While it traces, PopTorch replaces these with versions that default to the IPU.
_MADE_ON_IPU = {
    *(torch.arange, torch.empty, torch.full, torch.full_like, torch.linspace, torch.logspace, torch.normal),
    *(torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm, torch.range, torch.tensor),
    *(torch.zeros, torch.zeros_like),
}
# These take only a shape, a dtype or a device from their first tensor.
_LIKE_FIRST = {
    *(torch.empty_like, torch.full_like, torch.ones_like, torch.zeros_like),
    *(Tensor.new_empty, Tensor.new_full, Tensor.new_ones, Tensor.new_zeros, Tensor.new_tensor),
}
# These take only a shape from their second.
_LIKE_SECOND = {Tensor.expand_as, Tensor.reshape_as, Tensor.view_as}
_COPIES = {Tensor.copy_, Tensor.__setitem__}
_READS = {Tensor.item, Tensor.numpy, Tensor.tolist, Tensor.__bool__, Tensor.__float__, Tensor.__int__}


class Place(enum.IntEnum):
    """The result of an operation is in the greatest of its operands' places."""

    HOST = 0
    CONSTANT = 1  # On the IPU, with a value that PopTorch computes on the host as it compiles.
    VARIABLE = 2


class Places:
    """A tensor that is not known to be on the IPU is on the host."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Place]] = {}  # Holding the tensor keeps its id from being used again.

    def of(self, tensor: Tensor) -> Place:
        """A view shares its base's place, which an in-place operation may have raised since."""
        return max(self._known.get(id(each), (each, Place.HOST))[1] for each in (tensor, tensor._base))

    def put(self, tensors: Iterable[Tensor], place: Place) -> None:
        for tensor in tensors:
            for each in (tensor, tensor._base) if place is Place.VARIABLE else (tensor,):
                if each is not None:
                    self._known[id(each)] = (each, max(place, self.of(each)))

    def of_result(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Place:
        places = [self.of(each) for each in operands]
        if func in _LIKE_FIRST:
            places[0] = min(places[0], Place.CONSTANT)
        elif func in _LIKE_SECOND:
            del places[1:]
        elif func in (Tensor.to, Tensor.type_as):
            places[1:] = [min(each, Place.CONSTANT) for each in places[1:]]
        device = _named_device(func, args, kwargs)
        # `tensor.device` is the CPU in emulation, so only the text "cpu" surely means the host.
        is_moved = device != "cpu" if device is not None else func in _MADE_ON_IPU and "device" not in kwargs
        return max([*places, Place.CONSTANT if is_moved else Place.HOST])

    def stray(self, func: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor | None:
        """A host tensor that the call would combine with an IPU one."""
        if func in _LIKE_FIRST or func in _LIKE_SECOND or func in _COPIES or func in (Tensor.to, Tensor.type_as):
            return None
        on_host = [each for each in operands if self.of(each) is Place.HOST]
        if func is Tensor.__getitem__:  # Torch reads a single index on the host.
            on_host = [each for each in on_host if each.dim()]
        return on_host[0] if on_host and any(self.of(each) is not Place.HOST for each in operands) else None

    def moves_to_host(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        to_cpu_type = func is Tensor.type and len(args) > 1 and not isinstance(args[1], torch.dtype)
        leaves = func is Tensor.cpu or func in _READS or to_cpu_type
        leaves = leaves or (func is Tensor.to and _named_device(func, args, kwargs) == "cpu")
        return leaves and self.of(args[0]) is not Place.HOST


def _named_device(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    positional = [each for each in args[1:2] if func is Tensor.to and isinstance(each, (str, torch.device))]
    return positional[0] if positional else kwargs.get("device")
