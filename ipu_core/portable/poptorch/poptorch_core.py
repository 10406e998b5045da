"""PopTorch's exceptions."""

from __future__ import annotations


class Error(Exception):
    """A program that the IPU would refuse, or that this implementation cannot run faithfully."""

    def __init__(self, message: str, type: str = "poptorch_py_error", location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = location


class RecoverableError(Error):
    """A fault of the hardware that a reset cures. Emulation has none."""


class UnrecoverableError(Error):
    """A fault of the hardware that no reset cures. Emulation has none."""


class TooEarly(Error, AssertionError):
    """Something was asked of a model before it had compiled or run. PopTorch raises either class for that."""


class BadArguments(Error, AssertionError, TypeError):
    """Arguments that do not fit a signature. PopTorch raises either of the first two, and Python the third."""


class FloatingPointTrap(Error, RuntimeError):
    """Raised where the chip would halt, once `Precision.enableFloatingPointExceptions` is on."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Floating-point exception: {cause}.", type="poplar_application_runtime_error")
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.cause,)
