"""Fashion-MNIST, by Zalando Research (MIT licence). Its test images are our validation set."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.download import DownloadError, download
from ipu_core.paths import cache_dir

from .dataset import ImageData, Split
from .idx import parse_idx, read_unpacked
from .options import Pixels, assemble

CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
EMBEDDED = Path(__file__).parents[1] / "embedded" / "fashion_mini.npz"

_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Checksums of the unzipped bytes, since mirrors zip the same data differently.
_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_TORCHVISION_FOLDERS = ("raw", "FashionMNIST/raw")


def fashion_mini(mean: Pixels, std: Pixels, target_kind: str | None = None, **keys: Any) -> ImageData:
    with np.load(EMBEDDED, allow_pickle=False) as arrays:
        train, val = (Split(arrays[f"{name}_images"], arrays[f"{name}_labels"]) for name in ("train", "val"))
    return assemble(train, val, CLASSES, mean, std, "fashion_mini (embedded)", target_kind=target_kind, **keys)


def fashion_mnist(
    root: str | None, mean: Pixels, std: Pixels, target_kind: str | None = None, **keys: Any
) -> ImageData:
    files = _files_at_root(Path(os.path.expanduser(root))) if root else _files_in(_DEBIAN) or _cached_files()
    train, val = _read_split(*files[:2]), _read_split(*files[2:])
    if train.images.shape[1:] != val.images.shape[1:]:
        raise InputError(f"The images in {files[0]} and {files[2]} differ in size.")
    return assemble(
        train, val, CLASSES, mean, std, f"fashion_mnist ({files[0].parent})", target_kind=target_kind, **keys
    )


def _file_in(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)


def _files_in(folder: Path) -> list[Path]:
    """All four files, or none."""
    files = [path for path in (_file_in(folder, name) for name in _SHA256) if path]
    return files if len(files) == len(_SHA256) else []


def _files_at_root(root: Path) -> list[Path]:
    for folder in (root, *(root / name for name in _TORCHVISION_FOLDERS)):
        files = _files_in(folder)
        if files:
            return files
    missing = ", ".join(name for name in _SHA256 if not _file_in(root, name))
    problem = "lacks" if root.is_dir() else "is not a folder. It must be one that holds"
    raise InputError(f"data.root={root} {problem} {missing} (with or without .gz).")


def _cached_files() -> list[Path]:
    folder = cache_dir() / "fashion-mnist"
    files = [folder / f"{name}.gz" for name in _SHA256]
    try:
        for path, checksum in zip(files, _SHA256.values()):
            download(f"{_URL}/{path.name}", path, functools.partial(_has_checksum, checksum))
    except DownloadError as error:
        raise InputError(
            f"Fashion-MNIST is in neither {_DEBIAN} nor {folder}, and the download failed ({error}). Set "
            "data.root to a folder with its four IDX files, install Debian's dataset-fashion-mnist, or use "
            "data=fashion_mini."
        ) from error
    return files


def _has_checksum(checksum: str, path: Path) -> bool:
    try:
        return hashlib.sha256(read_unpacked(path)).hexdigest() == checksum
    except InputError:
        return False


def _read_split(images_path: Path, labels_path: Path) -> Split:
    images = parse_idx(read_unpacked(images_path), 3, images_path)
    labels = parse_idx(read_unpacked(labels_path), 1, labels_path)
    if images.size == 0 or images.shape[1] != images.shape[2]:
        raise InputError(f"{images_path} must hold square images, but its shape is {images.shape}.")
    if len(images) != len(labels):
        raise InputError(f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels.")
    if labels.max() >= len(CLASSES):
        raise InputError(f"{labels_path} has the label {labels.max()}, but Fashion-MNIST's run from 0 to 9.")
    return Split(images[:, np.newaxis], labels)
