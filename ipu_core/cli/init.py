"""`ipu-core init DIR --template NAME`"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import tempfile
from pathlib import Path
from typing import Mapping, Sequence

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.runs.storage import storing

from .extras import EXTRAS
from .projects import TEMPLATES, project_files, requirement
from .saved_runs import reserved_stdout


def init(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core init",
        description="Write a small project that trains as it is, offline.",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    summaries = [
        f"{name}: {each.summary}" + (f" (needs ipu-core{each.brackets})" if each.extras else "")
        for name, each in TEMPLATES.items()
    ]
    parser.add_argument(
        "--template", choices=TEMPLATES, default="images", help="\n".join([*summaries, "The default is images."])
    )
    options = parser.parse_args(arguments)
    folder, template = Path(os.path.expanduser(options.folder)), TEMPLATES[options.template]
    _check_empty(folder)
    _write(folder, project_files(options.template))
    steps = [f"cd {printable(shlex.quote(str(folder)))}", "ipu-core train"]
    notes = []
    if template.extras:
        missing = [module for name in template.extras for module in EXTRAS[name].missing()]
        state = f"Not installed yet: {', '.join(missing)}." if missing else "That is installed."
        notes.append(f"It needs ipu-core{template.brackets}. {state}")
        steps[1:1] = ["pip install -r requirements.txt"] if missing else []
    if "file:" in requirement(template):
        notes.append("requirements.txt takes ipu-core from a path on this machine. For CI, put a git URL there.")
    with reserved_stdout() as out:
        print(f"Wrote the {options.template} project to {printable(folder)}: {template.summary}.", file=out)
        print(*notes, "", *(f"  {each}" for each in steps), sep="\n", file=out)
    return outcome.FINISHED


def _check_empty(folder: Path) -> None:
    name = printable(folder)
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest) or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"Cannot write a project to {name}: {printable(nearest)} is not a writable folder.")
    # Resolved, since `new/..` names a folder that exists.
    held = os.listdir(folder.resolve()) if os.path.isdir(folder.resolve()) else []
    if held:
        raise InputError(f"{name} is not empty: it has {printable(min(held))}. Give a new or empty folder.")


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """The files move into place only once all are written, so that a full disk leaves no half of a project."""
    folder = folder.resolve()
    is_new = not os.path.exists(folder)
    try:
        with storing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".part", dir=folder) as partial:
                for name, content in files.items():
                    Path(partial, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(partial, name).write_bytes(content)
                for each in list(Path(partial).iterdir()):
                    each.rename(folder / each.name)
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # If it is still empty.
