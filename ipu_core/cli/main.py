"""`ipu-core COMMAND ...`"""

from __future__ import annotations

import argparse
import signal
import sys
from typing import Sequence

import ipu_core

from . import exits
from .train import train

_COMMANDS = {"train": train}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ipu-core", description=ipu_core.__doc__, epilog="`ipu-core COMMAND --help` describes a command."
    )
    parser.add_argument("--version", action="version", version=f"ipu-core {ipu_core.__version__}")
    parser.add_argument("command", choices=_COMMANDS, help="train: train a model, or sweep with -m")
    command = parser.parse_args(arguments[:1]).command
    try:
        return _COMMANDS[command](arguments[1:])
    except KeyboardInterrupt:
        return exits.SIGNALLED + signal.SIGINT
