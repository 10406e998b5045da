"""Writing files so that neither a crash nor a full disk leaves a part of one."""

from __future__ import annotations

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Union

Content = Union[bytes, Iterable[Union[bytes, memoryview]]]  # A large file comes in pieces.

_STRICT = json.JSONEncoder(allow_nan=False)


class StorageError(Exception):
    """A write failed. Its message says all there is to say, so it is shown without a traceback."""


@contextlib.contextmanager
def storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def replace_file(path: Path, content: Content) -> None:
    """A reader sees the old file or the new one."""
    partial = path.with_name(f".{path.name}.part")
    try:
        with storing(path):
            write_flushed(partial, content)
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_flushed(path: Path, content: Content) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()  # In a folder from someone else, it could be a link to another file.
    with path.open("xb") as file:
        file.writelines(pieces_of(content))
        file.flush()
        os.fsync(file.fileno())


def pieces_of(content: Content) -> Iterable[bytes | memoryview]:
    return [content] if isinstance(content, bytes) else content


def flush_folder(path: Path) -> None:
    """Make its entries last, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_json(values: Mapping[str, Any], indent: int | None = None) -> bytes:
    return (json.dumps(_finite(values), indent=indent) + "\n").encode()


def to_json_lines(lines: Iterable[Mapping[str, Any]]) -> bytes:
    """Every step comes through here, so values are looked at one by one only in a line that needs it."""
    encoded = []
    for line in lines:
        try:
            encoded.append(f"{_STRICT.encode(line)}\n".encode())
        except ValueError:
            encoded.append(to_json(line))
    return b"".join(encoded)


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers refuse Python's spelling of it."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return {name: _finite(each) for name, each in value.items()} if isinstance(value, dict) else value
