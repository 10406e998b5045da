"""Tokens in the cache: written once in pieces, and then memory-mapped."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import mmap
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterable, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.paths import cache_dir

_VERSION = 1  # Raise it when tokenising changes.
_FACTS = "facts.json"
_DTYPE = np.dtype("<i4")


class Writer:
    """Appends to columns of integers, each a file."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self.checksums: dict[str, int] = {}
        self._files: dict[str, BinaryIO] = {}

    def add(self, column: str, values: Sequence[int] | np.ndarray) -> None:
        if column not in self._files:
            self._files[column] = self._stack.enter_context((self.folder / column).open("wb"))
        content = np.asarray(values, _DTYPE).tobytes()
        self._files[column].write(content)
        self.checksums[column] = zlib.crc32(content, self.checksums.get(column, 0))


class Column:
    """One of those files. Its pages are let go after each read, so that memory does not grow with the corpus."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, path.stat().st_size // _DTYPE.itemsize

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self._path,)

    def whole(self) -> np.ndarray:
        return np.fromfile(self._path, _DTYPE)

    def rows(self, starts: np.ndarray, lengths: np.ndarray, width: int, fill: int) -> np.ndarray:
        places = np.arange(width)
        values = np.frombuffer(self._map, _DTYPE)[np.minimum(starts[:, None] + places, self._size - 1)]
        self._map.madvise(mmap.MADV_DONTNEED)
        return np.where(places < lengths[:, None], values, fill).astype(np.int64)

    @functools.cached_property
    def _map(self) -> mmap.mmap:
        with self._path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return mapped


def digests(paths: Iterable[Path]) -> list[str]:
    """Of the files' contents, so that the cache cannot go stale."""
    found = []
    for path in paths:
        digest = hashlib.sha256()
        try:
            with path.open("rb") as file:
                for piece in iter(functools.partial(file.read, 2**20), b""):
                    digest.update(piece)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        found.append(digest.hexdigest())
    return found


def cached(key: Sequence[object], write: Callable[[Writer], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder that `write` filled for this key, and the facts that it returned, with the columns' "checksums"."""
    folder = cache_dir() / "text" / hashlib.sha256(ascii((_VERSION, *key)).encode()).hexdigest()[:24]
    facts = _facts_if_whole(folder)
    if facts is not None:
        return folder, facts
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(suffix=".part", dir=folder.parent) as temporary:
            with contextlib.ExitStack() as stack:
                writer = Writer(Path(temporary), stack)
                facts = {**write(writer), "checksums": writer.checksums}
            sizes = {file.name: file.stat().st_size for file in writer.folder.iterdir()}
            (writer.folder / _FACTS).write_text(json.dumps({**facts, "sizes": sizes}))
            folder.mkdir(exist_ok=True)
            for name in (*sizes, _FACTS):  # Several processes may do this at once, with the same contents.
                os.replace(writer.folder / name, folder / name)
    except OSError as error:
        raise InputError(
            f"Cannot keep the tokens in {folder.parent}: {error.strerror}. Set IPU_CORE_CACHE to another folder."
        ) from error
    return folder, facts


def _facts_if_whole(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        facts = json.loads((folder / _FACTS).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in facts["sizes"].items()):
            return facts
    return None
