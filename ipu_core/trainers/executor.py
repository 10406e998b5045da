"""A PopTorch executor whose compilation is a step of its own."""

from __future__ import annotations

from typing import Any, Callable, ContextManager

from ipu_core import backend
from ipu_core.assembly.input_checks import refusal


class Executor:
    """Stands in for `executor`, and runs `compile()` inside `compiling()` before the first call.

    PopTorch's compile hooks cannot do this: the SDK runs them while it traces, before Poplar has compiled.
    """

    def __init__(
        self,
        executor: Any,
        compiling: Callable[[], ContextManager[None]],
        saved: backend.DeviceState | None = None,
        optimizer: Any = None,
    ) -> None:
        self._executor = executor
        self._compiling = compiling
        self._saved = saved
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def __call__(self, *inputs: Any) -> Any:
        if not self._executor.isCompiled():
            poptorch = backend.poptorch()
            try:
                with self._compiling():
                    backend.compile_executor(self._executor, inputs, self._saved, self._optimizer)
            except (poptorch.RecoverableError, poptorch.UnrecoverableError):
                raise  # These are the hardware's faults, and not the model's.
            except poptorch.Error as error:
                raise refusal(error) from error
            self._saved = None
        return self._executor(*inputs)

    def setOptimizer(self, optimizer: Any) -> None:
        # Attaching writes back the rate that was read at detaching, so it must come before the new rate.
        if self._executor.isCompiled() and not self._executor.isAttachedToDevice():
            self._executor.attachToDevice()
        self._executor.setOptimizer(optimizer)
