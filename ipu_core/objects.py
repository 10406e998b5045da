"""The `_target_`s that stand for objects given to the Python API: `ipu_core.objects.model`, `.data` and `.task`.

Each resolves to a factory of the given object, so such a run is built like any other.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from typing import Any, Callable, Iterator, Mapping

from ipu_core.config import InputError

GROUPS = ("model", "data", "task")

_given: Mapping[str, Any] = {}


def target(group: str) -> str:
    return f"{__name__}.{group}"


def groups_in(values: Mapping[str, Any]) -> list[str]:
    """The groups of a config that were given as objects. Building them imports nothing, so it needs no trust."""
    return [group for group in GROUPS if values.get(group) == {"_target_": target(group)}]


@contextlib.contextmanager
def given(objects: Mapping[str, Any]) -> Iterator[None]:
    """Make the targets resolve to these objects, by group."""
    global _given
    before, _given = _given, objects
    try:
        yield
    finally:
        _given = before


def __getattr__(group: str) -> Callable[..., Any]:
    if group not in GROUPS:
        raise AttributeError(group)
    if group not in _given:
        raise InputError(
            f"This run's {group} was a Python object, which its folder does not hold. "
            f"Give it again in Python: ipu_core.load(RUN, {group}=...)."
        )
    from torch import nn

    value = _given[group]
    if group != "task" and isinstance(value, nn.Module):

        def build() -> Any:
            return _copy_of(value)

        build.__annotations__["return"] = type(value)  # Which tells whether it has loaders of its own.
        return build
    if group == "data" and not callable(value):
        return lambda: value
    if group == "task" and not (inspect.isclass(value) or inspect.isroutine(value)):
        # A task target that is not a class is taken for the task's function. So an instance needs a class.
        return type("Task", (), {"__new__": lambda cls: value})
    if not callable(value):
        raise InputError(f"model= takes an nn.Module, or a class or function that makes one, not {value!r}.")
    return value


def _copy_of(model: Any) -> Any:
    """A run casts its model and marks its stages, which must not happen to the caller's."""
    advice = "Give model= a class or a function that builds it."
    parts = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    for module in model.modules():
        functions = [*vars(module).values(), *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        for function in filter(inspect.isfunction, functions):
            if function.__globals__.get("__name__") == "torchmetrics.metric":  # A copy makes these anew.
                continue
            # deepcopy shares functions, so the copy would compute with the original's weights.
            if parts & set(map(id, inspect.getclosurevars(function).nonlocals.values())):
                raise InputError(f"The model cannot be copied, as {function.__qualname__} holds a part of it. {advice}")
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The model cannot be copied. {advice} {error}") from error
