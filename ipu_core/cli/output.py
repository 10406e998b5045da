"""Where a command's file goes. It is never one of the run's own, and replaces another only on request."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import tempfile
from pathlib import Path
from typing import Iterator

from ipu_core.config import InputError
from ipu_core.runs.checkpoints import PROGRESS
from ipu_core.runs.folder import CONFIG, CURVES
from ipu_core.runs.storage import StorageError, replace_file, storing


def add_output_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--output", "-o", type=Path, help=f"a {Path(name).suffix} file or a folder (default: RUN/{name})"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


class Output:
    """Making one checks it, before any work. With `numbered`, a file that the user did not name takes a free name."""

    def __init__(self, options: argparse.Namespace, name: str, numbered: bool = False) -> None:
        given = Path(os.path.expanduser(options.output or options.run)).absolute()
        suffix = Path(name).suffix
        is_folder = os.path.isdir(given) or not (given.suffix or os.path.lexists(given))
        if not is_folder and given.suffix.lower() != suffix:
            raise InputError(f"--output {given} must be a folder, or end in {suffix}.")
        self._path = given / name if is_folder else given
        self._overwrite = options.overwrite
        self._numbered = numbered and is_folder and not options.overwrite
        if self._path.name == CURVES and os.path.exists(self._path.with_name(CONFIG)):
            raise InputError(f"{self._path} is one of a run's own files. Give another --output.")
        if os.path.lexists(self._path) and not (self._overwrite or self._numbered):
            raise self._taken()
        _check_writable(self._path)

    def write(self, content: bytes) -> Path:
        with storing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            path = self._path if self._overwrite else self._claim()
        try:
            replace_file(path, content)
        except (StorageError, KeyboardInterrupt):
            if not self._overwrite:
                path.unlink()
            raise
        return path

    def _claim(self) -> Path:
        """Another command may be writing to the same folder."""
        first = self._path
        others = (first.with_name(f"{first.stem}_{number}{first.suffix}") for number in itertools.count(2))
        for path in itertools.chain([first], others if self._numbered else ()):
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path
        raise self._taken()

    def _taken(self) -> InputError:
        return InputError(f"{self._path} exists. Add --overwrite, or give another --output.")


class OutputFolder:
    """For a command that writes several files. `own` names the folders of a run that it may not write into."""

    def __init__(self, options: argparse.Namespace, name: str, own: tuple[str, ...]) -> None:
        self.path = path = Path(os.path.expanduser(options.output or options.run / name)).absolute()
        _check_writable(path / name)
        real = path.resolve()
        if (
            (real / CONFIG).exists()
            or (real / PROGRESS).exists()
            or (real.name in own and (real.parent / CONFIG).exists())
        ):
            raise InputError(f"{path} holds a run's own files. Give another --output.")
        if path.is_dir() and any(path.iterdir()) and not options.overwrite:
            raise InputError(f"{path} is not empty. Add --overwrite, or give another --output.")

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        """Give an empty folder, whose files move into place only once all of them are written."""
        is_new = not self.path.exists()
        try:
            with storing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".part", dir=self.path) as partial:
                    yield Path(partial)
                    for file in Path(partial).iterdir():
                        file.replace(self.path / file.name)
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    self.path.rmdir()  # If it is still empty.


def _check_writable(path: Path) -> None:
    nearest = next(folder for folder in path.parents if os.path.lexists(folder))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder. Give another --output.")
