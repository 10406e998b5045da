"""What a module is told of the executors that wrap it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable

from torch import nn

if TYPE_CHECKING:
    from ._executor import PoplarExecutor

# How often training has changed each module's weights, by which an inference executor sees that it is behind.
weight_changes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_set_aside: weakref.WeakKeyDictionary[nn.Module, Callable[[], PoplarExecutor | None]] = weakref.WeakKeyDictionary()


class _Unwrap:
    """The `destroy()` that a module gains while it is wrapped for training. Its copies are not wrapped."""

    def __init__(self, executor: PoplarExecutor | None = None) -> None:
        self.executor = executor

    def __call__(self) -> None:
        if self.executor:
            self.executor.destroy()
            unwrap(self.executor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unwrap, ()


def note_new_weights(module: nn.Module) -> None:
    weight_changes[module] = weight_changes.get(module, 0) + 1


def wrap(executor: PoplarExecutor) -> None:
    wrapper = _training_executor(executor.model)
    if wrapper is None:
        vars(executor.model)["destroy"] = _Unwrap(executor)
    elif wrapper is not executor:
        raise RuntimeError("This model is already wrapped by poptorch.trainingModel. Call model.destroy() first.")


def unwrap(executor: PoplarExecutor) -> None:
    if _training_executor(executor.model) is executor:
        del vars(executor.model)["destroy"]


def set_aside(module: nn.Module) -> None:
    """Unwrap a module until `resume`. Its executor keeps its program and the optimiser's state."""
    executor = _training_executor(module)
    if executor:
        executor.copyWeightsToHostIfNeeded()
        unwrap(executor)
        _set_aside[module] = weakref.ref(executor)


def resume(module: nn.Module) -> None:
    executor = _set_aside.pop(module, lambda: None)()
    if executor and not is_wrapped(module):
        wrap(executor)


def is_wrapped(module: nn.Module) -> bool:
    return _training_executor(module) is not None


def _training_executor(module: nn.Module) -> PoplarExecutor | None:
    return getattr(vars(module).get("destroy"), "executor", None)
