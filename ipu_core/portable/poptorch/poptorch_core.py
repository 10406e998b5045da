"""PopTorch's exception."""


class Error(Exception):
    """A program that the IPU would refuse, or that this implementation cannot run faithfully."""

    def __init__(self, message: str, type: str = "poptorch_py_error", location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = location


class FloatingPointTrap(Error, RuntimeError):
    """Raised where the chip would halt, once `Precision.enableFloatingPointExceptions` is on."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Floating-point exception: {cause}.", type="poplar_application_runtime_error")
