"""Noticing Python state that a traced `forward` uses up or changes. It runs once, so that happens only once."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import random
import sys
import sysconfig
import traceback
import types
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from .failures import users_line

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NUMBERS = (int, float, str, np.generic)
_TORCHS_FOLDER = Path(torch.__file__).parents[1]  # A virtual environment may borrow its libraries from another.
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        Path(__file__).parents[3],
        _TORCHS_FOLDER,
    )
)
_TORCHS_OWN = frozenset(vars(nn.Module())) | {"_trainer", "_current_fx_name"}
_MOST_ITEMS = 1000  # A longer list or array is taken for data, and is not watched.
_ONCE = "but it runs only once, when it is compiled"
_RANDOM = (
    "Warning: forward draws from {}, " + _ONCE + ", so the value is frozen for the whole run. "
    "Draw with torch, as in torch.rand(), or draw in the Dataset and pass the value in the batch."
)
_CHANGED = (
    "Warning: forward changes {}, " + _ONCE + ", so the value is frozen for the whole run. "
    "Keep it in a floating-point buffer (register_buffer) and change that in place, or pass it in the batch."
)


@contextlib.contextmanager
def noticing_frozen_state(model: nn.Module, warnings: list[str]) -> Iterator[None]:
    """Add a warning for each generator that the block draws from, and each attribute that it changes."""
    watch = _Watch()
    watch.add(_RANDOM.format("Python's random module"), random.getstate)
    watch.add(_RANDOM.format("np.random"), lambda: pickle.dumps(np.random.get_state(legacy=False)))
    watch.visit(model, type(model).__name__)
    with _noticing_new_generators(warnings):
        yield
    warnings += [warning for warning, read, before in watch.readings if read() != before]


class _Watch:
    """Walks from a model to the values that its own code can reach. It stays out of libraries' private state."""

    def __init__(self) -> None:
        self.readings: list[tuple[str, Callable[[], Any], Any]] = []
        self._seen: dict[int, Any] = {}

    def add(self, warning: str, read: Callable[[], Any]) -> None:
        self.readings.append((warning, read, read()))

    def visit(self, root: Any, root_name: str) -> None:
        waiting = [(root, root_name)]
        while waiting:
            value, name = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                with contextlib.suppress(Exception):  # This only advises, so an odd object must not stop the model.
                    waiting += self._children(value, name)

    def _children(self, value: Any, name: str) -> list[tuple[Any, str]]:
        if isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):  # It has no state.
                state = value.getstate if isinstance(value, random.Random) else functools.partial(pickle.dumps, value)
                self.add(_RANDOM.format(name), state)
        elif isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS:
                self.add(_CHANGED.format(name), value.tobytes)
        elif isinstance(value, (list, tuple, dict)):
            if len(value) <= _MOST_ITEMS:
                items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
                return self._entries(value, {key: f"{name}[{key!r}]" for key in items})
        elif isinstance(value, functools.partial):
            return [(value.func, name), (value.args, name), (value.keywords, name)]
        elif isinstance(value, types.MethodType):
            return [(value.__self__, name), (value.__func__, name)]
        elif isinstance(value, types.FunctionType):
            return self._reached_by(value) if _is_users(value) else []
        elif isinstance(value, type):
            return self._attributes(value, value.__name__, private=True) if _is_users(value) else []
        elif isinstance(value, nn.Module) or (_is_users(type(value)) and hasattr(value, "__dict__")):
            kind, is_users = type(value), _is_users(type(value))
            children = [(each, name) for each in (*kind.__mro__, *vars(value).get("_modules", {}).values())]
            return children + self._attributes(value, kind.__name__, private=is_users)
        return []

    def _attributes(self, owner: Any, name: str, private: bool) -> list[tuple[Any, str]]:
        skipped = {"training", *_TORCHS_OWN}
        # Weight norm, spectral norm and pruning compute NAME from such a parameter in each forward pass.
        skipped.update(
            each.rpartition("_")[0] for each in vars(owner).get("_parameters", ()) if each.endswith(("_orig", "_v"))
        )
        keys = [key for key in vars(owner) if key not in skipped and (private or not str(key).startswith("_"))]
        return self._entries(vars(owner), {key: f"{name}.{key}" for key in keys})

    def _reached_by(self, function: types.FunctionType) -> list[tuple[Any, str]]:
        code = function.__code__
        children = self._entries(
            function.__globals__, {key: key for key in code.co_names if key in function.__globals__}
        )
        for module, name in [each for each in children if isinstance(each[0], types.ModuleType) and _is_users(each[0])]:
            children += self._entries(
                vars(module), {key: f"{name}.{key}" for key in code.co_names if key in vars(module)}
            )
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                children.append((cell.cell_contents, name))
        return children

    def _entries(self, table: Any, names: Mapping[Any, str]) -> list[tuple[Any, str]]:
        """Watch the numbers and tensors among these entries of the table, and return the other entries."""
        others = []
        for key, name in names.items():
            if issubclass(type(table[key]), (*_NUMBERS, Tensor)):
                self.add(_CHANGED.format(name), functools.partial(_identity, table, key))
            else:
                others.append((table[key], name))
        return others


def _identity(table: Any, key: Any) -> Any:
    try:
        value = table[key]
    except LookupError:
        return None
    return repr(value) if isinstance(value, _NUMBERS) else id(value)


def _is_users(value: Any) -> bool:
    """Whether a class, function or module comes from a file or prompt outside the installed libraries."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return not file.startswith(_LIBRARIES) if file else name not in sys.builtin_module_names


@contextlib.contextmanager
def _noticing_new_generators(warnings: list[str]) -> Iterator[None]:
    """An unseeded NumPy generator, and `secrets`, take their entropy through the function that this watches."""
    urandom = random._urandom  # type: ignore[attr-defined]

    def noting(size: int) -> bytes:
        stack = traceback.extract_stack()[:-1]
        line = users_line([frame for frame in stack if frame.filename != random.__file__])
        if line and not any(frame.filename.startswith("<frozen importlib") for frame in stack[-20:]):
            warnings.append(_RANDOM.format(f"a new generator, at {line}"))
        return urandom(size)

    vars(random)["_urandom"] = noting
    try:
        yield
    finally:
        vars(random)["_urandom"] = urandom
