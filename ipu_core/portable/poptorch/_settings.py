"""The typed, freezable bag of values behind `Options` and its parts."""

from __future__ import annotations

import copy
import difflib
import numbers
from typing import Any, ClassVar, TypeVar

from ._strategies import ExecutionStrategy

_Self = TypeVar("_Self", bound="Settings")


class UnknownOption(AssertionError, AttributeError):
    """PopTorch asserts on an unknown name, while `hasattr` and `copy` need an `AttributeError`."""


class Settings:
    """Values that read and assign as attributes. Each keeps the type of its default, unless that is None."""

    _values: dict[str, Any]
    _defaults: dict[str, Any]
    _frozen: bool
    # What the entries of `hardware` read as until they are set.
    _RECORDED: ClassVar[dict[str, Any]] = {}

    def __init__(self, **defaults: Any) -> None:
        self.__dict__.update(_values=defaults, _defaults=dict(defaults), _frozen=False)

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__.get("_values", {})
        for table in (values, values.get("hardware", ())):
            if name in table:
                return table[name]
        if name not in self._RECORDED:
            raise self._unknown(name)
        return copy.copy(self._RECORDED[name])

    def __setattr__(self, name: str, value: Any) -> None:
        (self._record if name in self._RECORDED else self._set)(**{name: value})

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(_values=copy.deepcopy(self._values, memo), _defaults=self._defaults, _frozen=False)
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
            self._values[name] = _like(self._defaults[name], name, value)
        return self

    def _record(self: _Self, **values: Any) -> _Self:
        """Keep settings that only tune the hardware, and so cannot change a result."""
        checked = {name: _like(self._RECORDED.get(name), name, value) for name, value in values.items()}
        return self._set(hardware={**self.hardware, **checked})

    def toDict(self) -> dict[str, Any]:
        """All the values, those of the parts included, under the names that they read back as."""
        merged = dict(self._values.get("hardware", {}))
        for name, value in self._values.items():
            if name != "hardware":
                merged.update(value.toDict() if isinstance(value, Settings) else {name: value})
        return merged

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


def _like(default: Any, name: str, value: Any) -> Any:
    if type(default) is int and isinstance(value, numbers.Integral):
        return int(value)
    kind = ExecutionStrategy if isinstance(default, ExecutionStrategy) else type(default)
    if default is not None and not isinstance(value, kind):
        raise AssertionError(f"Option {name} must be of type {kind.__name__}, but got {value!r}")
    return value
