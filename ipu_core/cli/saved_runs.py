"""What `evaluate`, `predict` and `export` share: their arguments, their streams and their refusals."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from typing import Callable, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.storage import StorageError
from ipu_core.workflows import exits
from ipu_core.workflows.reopen import add_run_arguments


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ipu-core {command}", description=description, allow_abbrev=False)
    add_run_arguments(parser)
    parser.add_argument(
        "--checkpoint", metavar="NAME", help="last, best or a checkpoint's name (default: the final weights)"
    )
    return parser


def execute(action: Callable[[argparse.Namespace, TextIO], int], options: argparse.Namespace) -> int:
    """`action` is given standard output. Whatever else is printed, as by a user's code, goes to standard error."""
    out = sys.stdout
    if hasattr(out, "reconfigure"):
        out.reconfigure(errors="backslashreplace")  # A class's name may not fit the locale.
    try:
        with contextlib.redirect_stdout(sys.stderr), logging_to(ConsoleHandler()):
            code = action(options, out)
        out.flush()
        return code
    except InputError as error:
        return exits.refuse(error)
    except StorageError as error:
        return exits.fail(error)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
        return exits.SIGNALLED + signal.SIGPIPE


def refuse_overrides(command: str, overrides: Sequence[str]) -> None:
    if overrides:
        raise InputError(
            f"{command} takes no overrides, but got {', '.join(overrides)}. It uses the run's own model and "
            "preprocessing, in float32 on the CPU."
        )
