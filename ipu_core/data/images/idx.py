"""The IDX files of MNIST and its kin."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from ipu_core.config import InputError

_GZIP = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_unpacked(path: Path) -> bytes:
    """A file's bytes, unzipped if its content, whatever its name, is gzip."""
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(_GZIP) else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def parse_idx(content: bytes, dimensions: int, path: Path) -> np.ndarray:
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
    shape = struct.unpack(f">{dimensions}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise InputError(
            f"{path} is damaged: its header promises {math.prod(shape):,} bytes, but {len(content) - header:,} follow."
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
