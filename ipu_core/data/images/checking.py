"""Finding the unusable files before training. A file that passed is not opened again until it changes."""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path
from typing import BinaryIO, Sequence

import numpy as np

from ipu_core.data.cache import read_arrays, stamps, write_arrays
from ipu_core.data.workers import results, worker_count

from .decoding import MAX_PIXELS, UnusableImage, decode_file, reading
from .headers import ordinary_size

# `content` is equal for copies of a file, and `side` is 0 unless the picture is square.
_FACTS = np.dtype([("stamp", "<u8"), ("content", "<u8"), ("side", "<u4"), ("decoded", "?")])
_SAMPLE_BYTES = 8192
_FILES_PER_JOB = 250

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
    many = len(pieces) > 8  # Fewer are done before a worker has started.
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
    """The quick check takes a JPEG or PNG on trust if it begins and ends as one should. It decodes the rest."""
    with reading(path) as (file, length):
        sample = _sample(file, length)
        size = ordinary_size(file, sample)
        decode = full or size is None or not 0 < size[0] * size[1] <= MAX_PIXELS
        if size is None:  # The format may be uncompressed, with all that differs from another file in the middle.
            file.seek(0)
            sample = file.read()
        if decode or size is None:
            size = decode_file(file, channels=3, background=255).size
    digest = hashlib.blake2b(sample, digest_size=8, salt=length.to_bytes(8, "little")).digest()
    return int.from_bytes(digest, "little"), size[0] if size[0] == size[1] else 0, decode


def _sample(file: BinaryIO, length: int) -> bytes:
    """Both ends. In a compressed file, nearly any change shows there or in the length."""
    start = file.read(_SAMPLE_BYTES)
    if length <= _SAMPLE_BYTES:
        return start
    file.seek(length - _SAMPLE_BYTES)
    return start + file.read()
