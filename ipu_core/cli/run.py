"""`ipu-core run`: Python, with stand-ins for the modules of Graphcore's SDK."""

from __future__ import annotations

import os
import sys
from typing import Iterator, Sequence

from ipu_core.config import InputError
from ipu_core.portable import stand_ins

_HELP = """\
usage: ipu-core run SCRIPT [args]
       ipu-core run -m MODULE [args]

Run existing IPU code as `python` would. Where Graphcore's SDK is not installed, its modules, such as poptorch,
are ipu-core's emulation, in this process and in those that it starts. Python's options, such as -u, go first.
"""


def run(arguments: Sequence[str]) -> int:
    """Becomes the interpreter, so that argv, the import path, signals, tracebacks and the exit code are its own."""
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help"):
        print(_HELP, end="")
        return 0
    if not first:
        raise InputError("Give a program: ipu-core run SCRIPT [args], or ipu-core run -m MODULE [args].")
    isolating = [letter for letter in _pythons_options(arguments) if letter in "EIS"]
    if isolating:
        raise InputError(f"ipu-core run cannot take -{isolating[0]}, which would hide the emulated SDK modules.")
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, "PYTHONPATH": stand_ins.python_path()})


def _pythons_options(arguments: Sequence[str]) -> Iterator[str]:
    """The one-letter options before the program, which may be run together, as in `-uB`."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--check-hash-based-pycs":
            next(remaining, None)
            continue
        if not argument.startswith("-") or argument.startswith("--") or argument == "-":
            return
        for place, letter in enumerate(argument[1:], 2):
            if letter in "cm":
                return
            yield letter
            if letter in "WX":  # Its value is the rest of this argument, or else the next.
                if place == len(argument):
                    next(remaining, None)
                break
