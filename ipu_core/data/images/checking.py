"""Finding the unusable files before training. A file that passed is not opened again until it changes."""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence

import numpy as np
from PIL import Image

from ipu_core.data.cache import read_arrays, stamps, write_arrays
from ipu_core.data.workers import results, worker_count

from .decoding import JPEG_END, UnusableImage, as_shown, open_image, reading

# `content` is equal for copies of a file, and `side` is 0 unless the picture is square.
_FACTS = np.dtype([("stamp", "<u8"), ("content", "<u8"), ("side", "<u4"), ("decoded", "?")])
_SAMPLE_BYTES = 8192
_FILES_PER_JOB = 250
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")  # Baseline, extended and progressive.

_log = logging.getLogger(__name__)


def check_files(paths: Sequence[str], cache: Path, full: bool, workers: int | str) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's facts, and what is wrong with the unusable ones, by row."""
    facts = np.zeros(len(paths), _FACTS)
    facts["stamp"] = stamps(paths)
    passed = np.zeros(len(paths), bool)
    known = read_arrays(cache).get("facts")
    if known is not None and len(known):
        nearest = known[np.searchsorted(known["stamp"], facts["stamp"]) % len(known)]
        passed = (nearest["stamp"] == facts["stamp"]) & (nearest["decoded"] | (not full))
        facts[passed] = nearest[passed]

    due = np.flatnonzero(~passed)
    pieces = [due[start : start + _FILES_PER_JOB] for start in range(0, len(due), _FILES_PER_JOB)]
    many = len(pieces) > 8  # Fewer files take less time than starting a worker.
    if many:
        _log.info(f"Checking {len(due):,} image files")
    jobs = (([paths[row] for row in piece], full) for piece in pieces)
    faults = {}
    for number, findings in enumerate(results(_check_each, jobs, worker_count(workers, spare_cores=0) if many else 0)):
        for row, finding in zip(pieces[number], findings):
            if isinstance(finding, str):
                faults[int(row)] = finding
            else:
                facts[row], passed[row] = (facts["stamp"][row], *finding), True
    if len(faults) < len(due):
        write_arrays(cache, facts=facts[passed][np.argsort(facts["stamp"][passed])])
    return facts, faults


def _check_each(paths: list[str], full: bool) -> list[tuple[int, int, bool] | str]:
    findings: list[tuple[int, int, bool] | str] = []
    for path in paths:
        try:
            findings.append(_check(path, full))
        except UnusableImage as error:
            findings.append(str(error))
    return findings


def _check(path: str, full: bool) -> tuple[int, int, bool]:
    """Return the file's facts. Unless `full`, an ordinary JPEG or PNG is not decoded."""
    with reading(path) as (file, length):
        sample, image = _sample(file, length), open_image(file)
        decode, size = full, image.size
        if not _is_ordinary(image, file, sample):
            file.seek(0)
            decode, sample = True, file.read()  # If it is uncompressed, two files may differ only in the middle.
        if decode:
            size = as_shown(image, channels=3, background=255).size
    digest = hashlib.blake2b(sample, digest_size=8, salt=length.to_bytes(8, "little")).digest()
    return int.from_bytes(digest, "little"), size[0] if size[0] == size[1] else 0, decode


def _is_ordinary(image: Image.Image, file: BinaryIO, tail: bytes) -> bool:
    """Do not change the answer for any file: it decides which bytes are hashed, and so saved runs' splits."""
    if image.format == "PNG" and tail.endswith(_PNG_END) and image.mode[0] != "I":  # 16-bit grey may be too dark.
        kinds = itertools.islice(_segments(file, png=True), 65)
        return next((kind for kind in kinds if kind in (b"IDAT", b"acTL")), None) == b"IDAT"
    is_jpeg = image.format in ("JPEG", "MPO") and tail.endswith(JPEG_END)
    return is_jpeg and any(kind in _JPEG_FRAMES for kind in itertools.islice(_segments(file, png=False), 64))


def _segments(file: BinaryIO, png: bool) -> Iterator[bytes]:
    """The kind of each segment, up to the first stray byte. Pillow skips such bytes and does not tell."""
    file.seek(8 if png else 2)
    while start := file.read(8 if png else 4):
        length = int.from_bytes(start[:4], "big") + 4 if png else int.from_bytes(start[2:], "big") - 2
        if not png and (start[0] != 0xFF or length < 0):
            return
        yield start[4:] if png else start[:2]
        file.seek(length, os.SEEK_CUR)


def _sample(file: BinaryIO, length: int) -> bytes:
    """Read both ends of the file. In a compressed file, nearly any change shows there or in the length."""
    start = file.read(_SAMPLE_BYTES)
    if length <= _SAMPLE_BYTES:
        return start
    file.seek(length - _SAMPLE_BYTES)
    return start + file.read()
