"""`ipu-core completion SHELL`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

from .candidates import candidates

_SCRIPTS = Path(__file__).with_name("shells")


def completion(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core completion",
        description="Print the script that makes Tab complete commands, flags, groups, options and keys.",
        epilog='In ~/.bashrc: eval "$(ipu-core completion bash)". In ~/.zshrc, after compinit, the same with zsh. '
        "In config.fish: ipu-core completion fish | source.",
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.add_argument("--line", help=argparse.SUPPRESS)  # The scripts ask with this, for the line up to the cursor.
    options = parser.parse_args(arguments)
    if options.line is None:
        print((_SCRIPTS / f"ipu-core.{options.shell}").read_text("utf-8"), end="")
    else:
        for each in candidates(options.line):
            print(each)
    return 0
