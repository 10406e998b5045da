"""The typed, freezable bag of values behind `Options` and its parts."""

from __future__ import annotations

import copy
import difflib
import numbers
from typing import Any, TypeVar

from ._strategies import ExecutionStrategy

_Self = TypeVar("_Self", bound="Settings")


class UnknownOption(AssertionError, AttributeError):
    """PopTorch asserts on an unknown name, while `hasattr` and `copy` need an `AttributeError`."""


class Settings:
    """Values that read and assign as attributes. Each keeps the type of its default, unless that is None."""

    _values: dict[str, Any]
    _frozen: bool

    def __init__(self, **defaults: Any) -> None:
        self.__dict__.update(_values=defaults, _frozen=False)

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__.get("_values", {})
        if name not in values:
            raise self._unknown(name)
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._set(**{name: value})

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(_values=copy.deepcopy(self._values, memo), _frozen=False)
        return clone

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"{type(self).__name__}({values})"

    def _set(self: _Self, **values: Any) -> _Self:
        if self._frozen:
            raise AttributeError(
                "These options are frozen, because a DataLoader or a model uses them. Change a clone() instead."
            )
        for name, value in values.items():
            if name not in self._values:
                raise self._unknown(name)
            current = self._values[name]
            if type(current) is int and isinstance(value, numbers.Integral):
                value = int(value)
            kind = ExecutionStrategy if isinstance(current, ExecutionStrategy) else type(current)
            if current is not None and not isinstance(value, kind):
                raise AssertionError(f"Option {name} must be of type {kind.__name__}, but got {value!r}")
            self._values[name] = value
        return self

    def _record(self: _Self, **values: Any) -> _Self:
        """Keep settings that only tune the hardware, and so cannot change a result."""
        return self._set(hardware={**self.hardware, **values})

    def _freeze(self) -> None:
        self.__dict__["_frozen"] = True
        for value in self._values.values():
            if isinstance(value, Settings):
                value._freeze()

    def _unknown(self, name: str) -> UnknownOption:
        known = [*self.__dict__.get("_values", {}), *(n for n in dir(type(self)) if not n.startswith("_"))]
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return UnknownOption(f"The portable PopTorch has no option {name!r} in {type(self).__name__}.{hint}")
