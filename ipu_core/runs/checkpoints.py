"""A run's checkpoints: a folder each, of safetensors and JSON, that appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from ipu_core.config import InputError

from .scores import usual_monitor
from .storage import Content, flush_folder, pieces_of, storing, to_json, write_flushed

FORMAT = 1
FOLDER = "checkpoints"
WEIGHTS = "model.safetensors"
STATE = "state.safetensors"
PROGRESS = "checkpoint.json"
CHECKSUMS = "SHA256SUMS"

_BLOCK_BYTES = 1 << 20
_NAME = re.compile(r"step_(\d+)(_unscored)?")


class Damaged(InputError):
    pass


class Checkpoint(NamedTuple):
    path: Path
    progress: dict[str, Any]

    @property
    def weights(self) -> Path:
        return self.path / WEIGHTS

    @property
    def state(self) -> Path:
        """All else that the trainer needs to go on."""
        return self.path / STATE


def read_checkpoint(path: Path) -> Checkpoint:
    """Checks each file against its sum."""
    try:
        listed = (path / CHECKSUMS).read_bytes().splitlines()

        def verify(name: str) -> None:
            digest = hashlib.sha256()
            with (path / name).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
            if _checksum_line(name, digest) not in listed:
                raise Damaged(f"The checkpoint {path} is damaged: {name} does not match its checksum.")

        verify(PROGRESS)
        progress = json.loads((path / PROGRESS).read_bytes())
        check_format(progress["format"], FORMAT, f"The checkpoint {path}")
        verify(WEIGHTS)
        verify(STATE)
    except FileNotFoundError as error:
        raise Damaged(f"The checkpoint {path} is damaged: it lacks {Path(error.filename).name}.") from error
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"The checkpoint {path} is damaged: {error}.") from error
    return Checkpoint(path, progress)


def check_format(found: Any, known: int, what: str) -> None:
    if type(found) is not int or found > known:
        raise InputError(f"{what} has format {found}, but this ipu-core reads up to {known}. Upgrade ipu-core.")


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / FOLDER

    def paths(self) -> list[Path]:
        """The oldest first. A stop during an evaluation leaves an unscored one, which comes before its step's own."""
        named = [(_NAME.fullmatch(path.name), path) for path in self.folder.glob("step_*")]
        return [path for _, _, path in sorted((int(name[1]), not name[2], path) for name, path in named if name)]

    def best(self) -> Path | None:
        """By the monitored score, and of equals the earliest. If none has that score, the last that was evaluated."""
        merits = {path: merit for path in self.paths() if (merit := _merit(path))}
        return max(merits, key=merits.__getitem__, default=None)

    def latest(self) -> tuple[Checkpoint | None, dict[Path, Damaged]]:
        """The newest that is whole, and what is wrong with any after it."""
        damaged: dict[Path, Damaged] = {}
        for path in reversed(self.paths()):
            try:
                return read_checkpoint(path), damaged
            except Damaged as error:
                damaged[path] = error
        return None, damaged

    def write(self, progress: Mapping[str, Any], weights: Content, state: Content, keep: int) -> Path:
        """Earlier ones beyond the last `keep` and the best go only once this one is on the disk."""
        path = self.folder / f"step_{progress['step']:08d}{'_unscored' if progress['unscored'] else ''}"
        contents = {WEIGHTS: weights, STATE: state, PROGRESS: to_json({"format": FORMAT, **progress}, indent=2)}
        partial = self._scratch()
        try:
            with storing(path):
                partial.mkdir(parents=True)
                lines = [_write_summed(partial / name, content) for name, content in contents.items()]
                write_flushed(partial / CHECKSUMS, [line + b"\n" for line in lines])
                flush_folder(partial)
                if path.exists():  # A resume has made its step the last one, and scored it.
                    path.rename(path.with_name(f"{path.name}_unscored"))
                partial.rename(path)
                flush_folder(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        best = self.best()
        for old in self.paths()[:-keep]:
            if old != best:
                with contextlib.suppress(OSError):
                    old.rename(self._scratch())  # Half deleted under its own name, it would pass for damaged.
        self.clear_scratch()
        return path

    def set_aside(self, path: Path) -> None:
        """Keep a damaged one under another name, since the run will reach its step again."""
        with storing(path):
            path.rename(path.with_name(f"damaged_{path.name}_{uuid.uuid4().hex[:6]}"))

    def clear_scratch(self) -> None:
        for path in self.folder.glob(".*.part"):
            shutil.rmtree(path, ignore_errors=True)

    def _scratch(self) -> Path:
        return self.folder / f".{uuid.uuid4().hex}.part"


def _write_summed(file: Path, content: Content) -> bytes:
    """Returns the file's line among the checksums."""
    digest = hashlib.sha256()

    def summed(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for piece in pieces:
            digest.update(piece)
            yield piece

    write_flushed(file, summed(pieces_of(content)))
    return _checksum_line(file.name, digest)


def _checksum_line(name: str, digest: Any) -> bytes:
    """As `sha256sum --check` reads it."""
    return f"{digest.hexdigest()}  {name}".encode()


def _merit(path: Path) -> tuple[bool, float] | None:
    try:
        progress = json.loads((path / PROGRESS).read_bytes())
        if progress["scored_step"] != progress["step"]:
            return None
        # Earlier releases did not record what ranks a checkpoint.
        monitored = progress.get("monitored", usual_monitor(progress["scores"], progress.get("target_kind")))
        if not monitored or monitored["value"] is None:
            return False, float(progress["step"])
        return True, float(monitored["value"]) * (1 if monitored["mode"] == "max" else -1)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
