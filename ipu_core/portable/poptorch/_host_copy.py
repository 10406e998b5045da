"""Keeping a module's own tensors current without copying them back after every call.

Once the device has moved on, each tensor is given a subclass that intercepts its next use. That use
fetches all of them and restores their classes, so they are ordinary tensors whenever they are current.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ._module_state import ModuleState


class HostCopy:
    def __init__(self, state: ModuleState, read_device: Callable[[], dict[int, Tensor]]) -> None:
        self._state = state
        self._read_device = read_device
        self._stale: dict[int, tuple[Tensor, type]] = {}
        self._stale_classes: dict[type, type] = {}

    def mark_stale(self) -> None:
        if self._stale:
            return
        tensors = self._state.tensors()
        for index in self._read_device():
            tensor = tensors[index]
            self._stale[index] = tensor, type(tensor)
            tensor.__class__ = self._stale_class(type(tensor))

    def refresh(self) -> bool:
        """Fetch the device's values if the host's are stale, and say whether they were."""
        stale = self.discard()
        with torch.inference_mode(False), torch.no_grad():
            for index, value in self._read_device().items() if stale else ():
                stale[index].copy_(value)
        return bool(stale)

    def discard(self) -> dict[int, Tensor]:
        """Keep the host's values as they are. Returns the tensors that were stale."""
        stale, self._stale = self._stale, {}
        for tensor, original in stale.values():
            tensor.__class__ = original
        return {index: tensor for index, (tensor, _) in stale.items()}

    def _stale_class(self, base: type) -> type:
        if base not in self._stale_classes:
            refresh = self.refresh

            class Stale(base):
                @classmethod
                def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                    refresh()
                    return func(*args, **(kwargs or {}))

                # These look at the class before they touch the data.
                def __deepcopy__(self, memo: Any) -> Any:
                    refresh()
                    return self.__deepcopy__(memo)

                def __reduce_ex__(self, protocol: Any) -> Any:
                    refresh()
                    return self.__reduce_ex__(protocol)

            self._stale_classes[base] = Stale
        return self._stale_classes[base]
