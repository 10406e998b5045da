"""CIFAR-10, collected and labelled by Krizhevsky, Nair and Hinton. Its test images are our validation set."""

from __future__ import annotations

import hashlib
import logging
import lzma
import os
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.cache import cache_file, read_arrays, stamps, write_arrays
from ipu_core.data.download import DownloadError, download
from ipu_core.data.notes import some
from ipu_core.data.workers import results, worker_count
from ipu_core.paths import cache_dir

from .cifar_batches import parse_batch
from .dataset import ImageData, Split
from .decoding import UnusableImage
from .layout import list_class_folders, split_folders
from .listing import contents
from .options import Pixels, assemble
from .preprocessing import Preprocessing, channels_first

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/cifar-10-python.tar.gz"
_SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_ARCHIVES = ("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz", "cifar-10-python.tar", "cifar-10-binary.tar")
_UNPACKED = ("", "cifar-10-batches-py", "cifar-10-batches-bin")
_PICKLES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_BATCH_SETS = (_PICKLES, tuple(f"{name}.bin" for name in _PICKLES))
# The real data set has batches of 31 MB, in an archive of 186 MB with 9 members.
_MAX_BATCH_BYTES, _MAX_ARCHIVE_BYTES, _MAX_MEMBERS = 2**26, 2**29, 1000
_FILES_PER_JOB = 1000
_NEEDED = (
    "cifar-10-python.tar.gz or cifar-10-binary.tar.gz, packed or unpacked, or a folder with train/CLASS/ and "
    "test/CLASS/ folders of images"
)

_log = logging.getLogger(__name__)


def cifar10(root: str | None, mean: Pixels, std: Pixels, target_kind: str | None = None, **keys: Any) -> ImageData:
    path = Path(os.path.abspath(os.path.expanduser(root))) if root else _cached_archive()
    notes: list[str] = []
    found = _archive_or_batches(path)
    if found:
        *parts, val = _read_archive(found) if found.is_file() else _read_batches(found)
        train = Split(np.concatenate([part.images for part in parts]), np.concatenate([part.labels for part in parts]))
    elif path.is_dir() and any(split_folders(folder) for folder in (str(path), *contents(str(path))[0][:1])):
        train, val, notes = _read_class_folders(str(path), keys.get("workers", "auto"))
    else:
        looked = f"for batches there and in {some(_UNPACKED[1:])}, for {some(_ARCHIVES)}, and for train/ and test/"
        problem = f"holds no CIFAR-10: we looked {looked}" if path.is_dir() else "does not exist"
        raise InputError(f"data.root={path} {problem}. It must be {_NEEDED}.")
    if (len(train), len(val)) != (50000, 10000):
        notes.append(
            "Warning: the whole of CIFAR-10 has 50,000 training and 10,000 test images, and this copy does not"
        )
    source = f"cifar10 ({printable(found or path)})"
    return assemble(train, val, CLASSES, mean, std, source, notes, target_kind=target_kind, **keys)


def _cached_archive() -> Path:
    def is_intact(path: Path) -> bool:
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256

    path = cache_dir() / "cifar-10" / _ARCHIVES[0]
    try:
        download(_URL, path, is_intact)
    except DownloadError as error:
        raise InputError(
            f"data.root is not set, CIFAR-10 is not at {path}, and the download failed ({error}). "
            f"Set data.root to {_NEEDED}."
        ) from error
    return path


def _archive_or_batches(root: Path) -> Path | None:
    for folder in (root / name for name in _UNPACKED):
        if any(os.path.isfile(folder / name) for names in _BATCH_SETS for name in names):
            return folder
    return next((path for path in (root, *(root / name for name in _ARCHIVES)) if os.path.isfile(path)), None)


def _whole_set(present: Any, place: Path) -> tuple[str, ...]:
    names = max(_BATCH_SETS, key=lambda names: sum(name in present for name in names))
    missing = [name for name in names if name not in present]
    if missing:
        raise InputError(f"{place} lacks {', '.join(missing)}. data.root must be {_NEEDED}.")
    return names


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} is too large for CIFAR-10: it holds more than the limit of {limit:,} bytes.")


def _read_batches(folder: Path) -> list[Split]:
    parts = []
    try:
        for name in _whole_set(os.listdir(folder), folder):
            _check_size(str(folder / name), (folder / name).stat().st_size, _MAX_BATCH_BYTES)
            parts.append(parse_batch((folder / name).read_bytes(), str(folder / name)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return parts


def _read_archive(path: Path) -> list[Split]:
    """Nothing is unpacked to disk, so a member's path does not matter."""
    parts = {}
    try:
        _check_size(str(path), path.stat().st_size, _MAX_ARCHIVE_BYTES)
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                _check_size(str(path), member.offset_data + member.size, _MAX_ARCHIVE_BYTES)
                if count >= _MAX_MEMBERS:
                    raise InputError(f"{path} has over {_MAX_MEMBERS:,} files. If they are images, unpack it first.")
                name = PurePosixPath(member.name).name
                file = archive.extractfile(member) if member.isfile() else None
                if file and any(name in names for names in _BATCH_SETS):
                    _check_size(f"{path}: {name}", member.size, _MAX_BATCH_BYTES)
                    parts[name] = parse_batch(file.read(), f"{path}: {name}")
            # The compression's own checksum is tested only at the end of the stream.
            if archive.fileobj and len(archive.fileobj.read(_MAX_BATCH_BYTES)) == _MAX_BATCH_BYTES:
                raise InputError(f"{path} has too much data after its last file to be a CIFAR-10 archive.")
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{path} is damaged, or no tar archive ({cause}). data.root must be {_NEEDED}.") from error
    return [parts[name] for name in _whole_set(parts, path)]


def _read_class_folders(root: str, workers: int | str) -> tuple[Split, Split, list[str]]:
    listing = list_class_folders(root)
    splits = {split: listing.of(split) for split in ("train", "val")}
    for split, samples in splits.items():
        names = {each.label for each in samples}
        if {name.lower() for name in names} != set(CLASSES):
            raise InputError(
                f"The {split} split of data.root={root} has the classes [{some(sorted(names), 12)}], but "
                f"CIFAR-10's are {', '.join(CLASSES)}. For other images, use data=folder."
            )
    paths = [each.path for samples in splits.values() for each in samples]
    labels = np.array([CLASSES.index(each.label.lower()) for samples in splits.values() for each in samples])
    cache, current = cache_file("cifar-10", root), stamps(paths)
    cached = read_arrays(cache)
    if np.array_equal(cached.get("stamps", ()), current) and not listing.faults:
        images = cached["images"]
    else:
        _log.info(f"Decoding {len(paths):,} images into the cache")
        jobs = [(paths[start : start + _FILES_PER_JOB],) for start in range(0, len(paths), _FILES_PER_JOB)]
        decoded = list(results(_decode, jobs, worker_count(workers, spare_cores=0) if len(jobs) > 1 else 0))
        faults = [*listing.faults, *(fault for _, faults in decoded for fault in faults)]
        if faults:
            raise InputError(*faults, "Mend these, or use data=folder, which can resize or skip them.")
        images = np.concatenate([part for part, _ in decoded])
        write_arrays(cache, stamps=current, images=images)
    count = len(splits["train"])
    notes = [*listing.notes, "Read from image files. Lossy copies, such as JPEGs, score below the original pixels"]
    return Split(images[:count], labels[:count]), Split(images[count:], labels[count:]), notes


def _decode(paths: list[str]) -> tuple[np.ndarray, list[str]]:
    images, faults = np.zeros((len(paths), 3, 32, 32), np.uint8), []
    preprocessing = Preprocessing(3, 32)
    for row, path in enumerate(paths):
        try:
            image = preprocessing.decode(path)
            if image.size != (32, 32):
                raise UnusableImage(f"{printable(path)} is not 32 x 32 pixels, as CIFAR-10's images are.")
            images[row] = channels_first(image)
        except UnusableImage as error:
            faults.append(str(error))
    return images, faults
