"""A module's parameters and buffers, as one list in which a tied tensor appears once."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple, Sequence

from torch import Tensor, nn

from .poptorch_core import Error


class _Slot(NamedTuple):
    table: dict[str, Any]  # A module's `_parameters` or `_buffers`.
    key: str
    index: int  # type: ignore[assignment]


class ModuleState:
    """Parameters come first, then buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.names: list[str] = []
        self.persistent: set[int] = set()  # The places of those that are in the module's `state_dict`.
        self._slots: list[_Slot] = []
        self._collect(module, "_parameters")
        self.parameter_count = len(self.names)
        self._collect(module, "_buffers")
        self._first_slots = list({slot.index: slot for slot in reversed(self._slots)}.values())
        self._first_slots.sort(key=lambda slot: slot.index)

    def tensors(self) -> list[Tensor]:
        """What the module holds now. Calls such as `module.half()` replace its buffers."""
        return [slot.table[slot.key] for slot in self._first_slots]

    def buffer_index(self, name: str) -> int:
        buffers = self.names[self.parameter_count :]
        if name not in buffers:
            raise Error(f"The model has no buffer named {name!r}. It has {buffers}.")
        return self.names.index(name)

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: Sequence[Tensor]) -> Iterator[None]:
        originals = [table[key] for table, key, _ in self._slots]
        try:
            for table, key, index in self._slots:
                table[key] = stand_ins[index]
            yield
            for table, key, index in self._slots:
                if table.get(key) is not stand_ins[index]:
                    raise Error(
                        f"forward rebinds or deletes {self.names[index]}. Change it in place, as with copy_() or +=."
                    )
        finally:
            for (table, key, _), original in zip(self._slots, originals):
                table[key] = original

    def _collect(self, root: nn.Module, table_name: str) -> None:
        indices: dict[int, int] = {}
        for prefix, module in root.named_modules():
            table = getattr(module, table_name)
            for key, tensor in table.items():
                if tensor is None:
                    continue
                if id(tensor) not in indices:
                    indices[id(tensor)] = len(self.names)
                    self.names.append(f"{prefix}.{key}" if prefix else key)
                self._slots.append(_Slot(table, key, indices[id(tensor)]))
                if key not in module._non_persistent_buffers_set:
                    self.persistent.add(indices[id(tensor)])
