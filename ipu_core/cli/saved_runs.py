"""What the commands that take a saved run share: their arguments and their streams."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Iterator, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.runs.progress import ConsoleHandler, logging_to


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--trust-code", action="store_true", help="let the run's config build code that is not ours")


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ipu-core {command}", description=description, allow_abbrev=False)
    add_run_arguments(parser)
    parser.add_argument(
        "--checkpoint", metavar="NAME", help="last, best or a checkpoint's name (default: the final weights)"
    )
    return parser


@contextlib.contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Give standard output, for the results. Whatever else is printed, as by a user's code, goes to standard error."""
    out = sys.stdout
    if hasattr(out, "reconfigure"):
        out.reconfigure(errors="backslashreplace")  # A class's name may not fit the locale.
    with contextlib.redirect_stdout(sys.stderr), logging_to(ConsoleHandler()):
        yield out
    out.flush()


def refuse_overrides(command: str, overrides: Sequence[str]) -> None:
    if overrides:
        raise InputError(
            f"{command} takes no overrides, but got {', '.join(overrides)}. It uses the run's own model and "
            "preprocessing, in float32 on the CPU."
        )
