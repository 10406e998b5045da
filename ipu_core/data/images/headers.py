"""The size of an ordinary JPEG or PNG. Pillow's own reading of the header would take most of the quick check's time."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO

JPEG_END = b"\xff\xd9"
_JPEG_START = b"\xff\xd8"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_END = b"IEND\xaeB`\x82"
_MOST_SEGMENTS = 64


def ordinary_size(file: BinaryIO, tail: bytes) -> tuple[int, int] | None:
    """Width and height. None for any file that is unusual or does not end as it should, which Pillow must judge."""
    file.seek(0)
    start = file.read(len(_PNG_START))
    try:
        if start.startswith(_JPEG_START) and tail.endswith(JPEG_END):
            return _jpeg_size(file)
        if start == _PNG_START and tail.endswith(_PNG_END):
            return _png_size(file)
    except struct.error:
        pass
    return None


def _jpeg_size(file: BinaryIO) -> tuple[int, int] | None:
    file.seek(len(_JPEG_START))
    for _ in range(_MOST_SEGMENTS):
        mark, kind, length = struct.unpack(">BBH", file.read(4))
        if mark != 0xFF or length < 2:
            break
        if kind in _JPEG_FRAMES:
            bits, height, width, components = struct.unpack(">BHHB", file.read(6))
            return (width, height) if bits == 8 and components in (1, 3, 4) else None
        file.seek(length - 2, os.SEEK_CUR)
    return None


def _png_size(file: BinaryIO) -> tuple[int, int] | None:
    width, height, bits, colours = struct.unpack(">IIBB7x", file.read(17))
    if (bits, colours) == (16, 0):  # Whether deep grey can be used depends on its values.
        return None
    for _ in range(_MOST_SEGMENTS):
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind in (b"IDAT", b"acTL"):  # The pixels, or before them the sign of an animation.
            return (width, height) if kind == b"IDAT" else None
        file.seek(length + 4, os.SEEK_CUR)
    return None
