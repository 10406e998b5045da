"""Files in the cache folder: arrays that are slow to compute, and writing a file atomically."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import PIL

from ipu_core.paths import cache_dir

_VERSION = 1  # Raise it when decoding or checking changes.

_log = logging.getLogger(__name__)


def cache_file(kind: str, root: str, *variant: object) -> Path:
    name = hashlib.sha256(ascii((_VERSION, PIL.__version__, root, *variant)).encode()).hexdigest()[:16]
    return cache_dir() / kind / f"{name}.npz"


def stamps(paths: Sequence[str]) -> np.ndarray:
    """A number for each file, which changes when it is moved, written to or given other permissions."""

    def stamp(path: str) -> bytes:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return bytes(8)
        state = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return hashlib.blake2b(os.fsencode(state), digest_size=8).digest()

    return np.frombuffer(b"".join(map(stamp, paths)), "<u8")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return nothing if the file is absent or damaged, since the caller can compute the arrays again."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception:
        return {}


def write_arrays(path: Path, **arrays: Any) -> None:
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        _log.warning(f"Warning: cannot write to the cache, so the next start will be as slow ({error}).")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds. Several processes may do this at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=".part", dir=path.parent) as folder:
        yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)
