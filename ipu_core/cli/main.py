"""`ipu-core COMMAND ...`"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import Callable, Sequence

import ipu_core
from ipu_core import processes
from ipu_core.imports import import_for_good
from ipu_core.processes.signals import Interrupted

# The command NAME is the function NAME of the module NAME here, from its arguments to an exit code. Only the
# chosen one is imported, so none pays for another's libraries.
COMMANDS = {
    "init": "write a small project that trains as it is",
    "train": "train a model, or sweep with -m",
    "resume": "continue a run from its last checkpoint, or finish a sweep",
    "list": "show the runs in a folder, with their status and best score",
    "report": "compare runs and sweeps",
    "evaluate": "score a run's model, on its own data or on other",
    "predict": "give a run's answers for images, a table or texts",
    "generate": "continue a text with a run's language model",
    "export": "write a run's model as ONNX, or for Hugging Face's from_pretrained",
    "diagnose": "find the layers that a run's precision harms, and what would mend them",
    "plan": "a dry run: its batches and steps, and whether IPUs would hold it",
    "run": "run an existing IPU script or module unchanged",
    "doctor": "say what this machine has, and what each gap costs",
    "completion": "print the script that makes Tab complete these commands",
}
_RENAMED = {"list": "list_runs"}  # It would hide the built-in.
_IN_ONE_PROCESS = ("report", "evaluate", "predict", "generate", "export", "diagnose")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ipu-core",
        description=ipu_core.__doc__,
        epilog="`ipu-core COMMAND --help` describes a command.",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ipu-core {ipu_core.__version__}")
    summaries = "\n".join(f"{name}: {summary}" for name, summary in COMMANDS.items())
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=summaries)
    if not arguments:
        parser.exit(2, parser.format_help())
    name = parser.parse_args(arguments[:1]).command
    try:
        return processes.leave(run_command(name, arguments[1:]))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def load_command(name: str) -> Callable[[Sequence[str]], int]:
    name = _RENAMED.get(name, name)
    return getattr(import_for_good(f"{__package__}.{name}"), name)


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Returns the exit code. An error of ours is shown without a traceback."""
    command = load_command(name)
    from ipu_core.config import InputError
    from ipu_core.runs.storage import StorageError
    from ipu_core.workflows import exits, launch

    try:
        if name in _IN_ONE_PROCESS:
            launch.require_one_process(f"`ipu-core {name}`")
        return command(arguments)
    except (InputError, StorageError, processes.ProcessFailed) as error:
        return exits.show_error(error)
    except Interrupted as stop:
        return 128 + stop.signal_number
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
