"""`ipu-core run`: Python, with stand-ins for the modules of Graphcore's SDK."""

from __future__ import annotations

import os
import sys
from typing import Sequence

from ipu_core.config import InputError
from ipu_core.portable import stand_ins

from . import exits

_HELP = """\
usage: ipu-core run SCRIPT [args]
       ipu-core run -m MODULE [args]

Run existing IPU code as `python` would. Where Graphcore's SDK is not installed, its modules, such as poptorch,
are ipu-core's emulation, in this process and in those that it starts.
"""


def run(arguments: Sequence[str]) -> int:
    """Becomes the interpreter, so that argv, the import path, signals, tracebacks and the exit code are its own."""
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help"):
        print(_HELP, end="")
        return exits.FINISHED
    if not first:
        return exits.refuse(InputError("Give a program: ipu-core run SCRIPT [args], or ipu-core run -m MODULE [args]."))
    if first.startswith("-") and first != "-" and not first.startswith(("-m", "-c")):
        return exits.refuse(
            InputError(
                f"ipu-core run has no option {first}. Set Python's own by variables, such as PYTHONUNBUFFERED=1."
            )
        )
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, "PYTHONPATH": stand_ins.python_path()})
