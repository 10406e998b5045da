"""Saying why `forward` cannot be traced, and at which of the user's lines."""

from __future__ import annotations

import contextlib
import itertools
import os
import traceback
from pathlib import Path
from typing import Iterable, Iterator

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from ..poptorch_core import Error

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep, contextlib.__file__)
_READS_A_VALUE = ("value out of a tracing tensor", "not supported for tensor subclasses", "data is not allocated yet")
_ON_SHAPES = "The IPU runs forward once, on shapes alone."


@contextlib.contextmanager
def pointing_at_the_users_line() -> Iterator[None]:
    """The user's own mistakes, such as shapes that do not match, keep their class and their traceback."""
    try:
        yield
    except Error as error:
        error.location = error.location or users_line(traceback.extract_tb(error.__traceback__))
        if error.location:
            error.message = f"{error.message} At {error.location}."
            error.args = (error.message,)
        raise
    except RuntimeError as error:
        if isinstance(error, DynamicOutputShapeException):
            problem = "gives a tensor whose shape depends on data"
        elif isinstance(error, DataDependentOutputException) or any(sign in str(error) for sign in _READS_A_VALUE):
            problem = "reads a tensor's value, as .item() and branching on a tensor do"
        elif type(error).__name__ == "UnsupportedOperatorException":  # torch 2.0 lacks the class.
            problem = f"uses {error.args[0]}, whose result torch cannot work out from shapes"
        else:
            raise
        location = users_line(traceback.extract_tb(error.__traceback__))
        where = f", at {location}" if location else ""
        raise Error(f"forward {problem}{where}. {_ON_SHAPES}", location=location) from error


def users_line(stack: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line of the traced code that is outside torch and the emulation, as file:number."""
    # What comes before these is the tracer's, some of it generated code.
    traced = itertools.dropwhile(lambda frame: frame.name not in ("micro_batch", "take_survey"), stack)
    frames = [each for each in traced if not each.filename.startswith(_LIBRARIES) and each.name != "__torch_function__"]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
