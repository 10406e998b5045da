"""The typed, freezable bag of values behind `Options` and its parts."""

from __future__ import annotations

import copy
import difflib
import enum
import numbers
from typing import Any, ClassVar, TypeVar

from .. import strict
from . import _released_names as released

_Self = TypeVar("_Self", bound="Settings")
_Copied = TypeVar("_Copied", bound="Freezable")


class UnknownOption(AssertionError, AttributeError):
    """PopTorch asserts on an unknown name, while `hasattr` and `copy` need an `AttributeError`."""


class Freezable:
    """Freezing reaches the parts. A deep copy is never frozen."""

    _is_frozen = False

    def checkIsFrozen(self, option: str | None = None) -> None:
        if self._is_frozen:
            raise AttributeError(
                "Can't modify frozen Options: a DataLoader or a model already uses them. Change a clone() instead."
            )

    def __deepcopy__(self: _Copied, memo: dict[int, Any]) -> _Copied:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return clone

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._freeze(frozen)

    def _unfreeze(self) -> None:
        self._freeze(False)


class Settings(Freezable):
    """Values under the SDK's names, which read and assign as attributes. Each keeps the type of its first value.

    A subclass sets its private attributes before it calls `__init__`.
    """

    _values: dict[str, Any]
    # What these read as until they are set. Until then they do not exist, and are not in `toDict()`.
    _UNSET: ClassVar[dict[str, Any]] = {}

    def __init__(self, **default_values: Any) -> None:
        vars(self)["_values"] = default_values

    def set(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name in kwargs:
            if name not in self._values and name not in self._UNSET:
                raise self._unknown(name)
        self.createOrSet(**kwargs)

    def createOrSet(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name, value in kwargs.items():
            before = self._values.get(name, self._UNSET.get(name))
            self._values[name] = value if before is None else of_type(type(before), name, value)

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self._values.pop(option, None)

    def update(self, other: dict[str, Any]) -> dict[str, Any]:
        """Add these values to `other`."""
        shared = sorted(self._values.keys() & other.keys())
        if shared:
            raise AssertionError(f"Can't merge the options, since both sides have the keys {shared}")
        other.update(self._values)
        return other

    def toDict(self) -> dict[str, Any]:
        return self.update({})

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __getattr__(self, name: str) -> Any:
        for table in (vars(self).get("_values", ()), self._UNSET):
            if name in table:
                return table[name]
        read = released.find(released.READERS, self, name)
        if read is None:
            raise self._unknown(name)
        strict.breach(f"reading {name}", self._unknown(name))
        return read(self)

    def __setattr__(self, name: str, value: Any) -> None:
        write = released.find(released.WRITERS, self, name)
        if write:
            strict.breach(f"assigning {name}", UnknownOption(f"Invalid option: {name} has a setter, and takes no `=`."))
            write(self, value)
            return None
        if not name.startswith("_"):
            return self.set(**{name: value})
        if name != "_is_frozen":
            self.checkIsFrozen()
            if "_values" in vars(self) and name not in vars(self):
                raise self._unknown(name)
        vars(self)[name] = value

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._shown().items())
        return f"{type(self).__name__}({values})"

    def _shown(self) -> dict[str, Any]:
        return self._values

    def _set(self: _Self, **values: Any) -> _Self:
        self.createOrSet(**values)
        return self

    def _set_private(self: _Self, name: str, value: Any) -> _Self:
        setattr(self, name, value)
        return self

    def _unknown(self, name: str) -> UnknownOption:
        known = [*vars(self).get("_values", {}), *(n for n in dir(type(self)) if not n.startswith("_"))]
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return UnknownOption(f"Invalid option or attribute: {type(self).__name__} has no {name!r}.{hint}")


def of_type(kind: type, name: str, value: Any) -> Any:
    """`value`, if it is of this type. An enumeration may be given by its number, as the SDK stores it."""
    if isinstance(value, kind):
        return value
    if issubclass(kind, enum.IntEnum) and type(value) is int and value in list(kind):
        return kind(value)
    error = AssertionError(f"Unexpected type for option {name}: it must be of type {kind.__name__}, but got {value!r}")
    if kind is not int or not isinstance(value, numbers.Integral):
        raise error
    strict.breach("NumPy integer as an option", error)
    return int(value)


def member_of(kind: type, name: str, value: Any) -> Any:
    """For the setters that take an enumeration's member, and not its number."""
    if not isinstance(value, kind):
        raise AssertionError(f"Option {name} must be of type {kind.__name__}, but got {value!r}")
    return value
