"""Finding the image files in folders, among what editors and operating systems leave there."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Iterator

from ipu_core.config import InputError
from ipu_core.config.printing import printable

_CLUTTER = re.compile(
    r"\..*|~\$.*|.*~|#.*#|.*\.(bak|tmp|swp|orig|part|crdownload|lnk)|.*:zone\.identifier|icon\r|(eh)?thumbs\.db"
    r"|desktop\.ini|__macosx|__pycache__|@eadir|\$recycle\.bin|#recycle|system volume information|lost\+found",
    re.IGNORECASE | re.DOTALL,
)
# With those that we cannot read, so that they are refused by name and not passed over.
_PICTURE = re.compile(
    r"jpe?g|jpe|jfif|mpo|a?png|bmp|dib|gif|tiff?|webp|p[bgpnf]m|jp2|j2k|jpx|avif"
    r"|hei[cf]|jxl|svg|eps|psd|xcf|ico|tga|pcx|exr|hdr|dcm|fits|dng|cr[23]|nef|arw|raf|orf|rw2",
    re.IGNORECASE,
)
_SIDECAR = re.compile(r"txt|json|xml|xmp|csv|tsv|md|ya?ml|aae|thm", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", re.DOTALL)


def image_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files that are named, whatever they hold, and the images at any depth in the folders that are."""
    found: list[Path] = []
    for path in map(os.path.expanduser, paths):
        if os.path.isdir(path):
            inside = [Path(file) for file in files_under(path) if is_picture(file)]
            if not inside:
                raise InputError(f"The folder {printable(path)} holds no image files.")
            found += inside
        elif os.path.lexists(path):
            found.append(Path(path))
        else:
            raise InputError(f"{printable(path)} does not exist.")
    return found


def contents(folder: str) -> tuple[list[str], list[str]]:
    """The paths of a folder's folders and of its files, sorted, without clutter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not _CLUTTER.fullmatch(entry.name):
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.path)
    except OSError as error:
        raise InputError(f"Cannot read the folder {printable(folder)}: {error.strerror}.") from error
    return sorted(folders), sorted(files)


def files_under(folder: str, visited: set[str] | None = None) -> Iterator[str]:
    """Links are followed, but no folder is read twice, and none that holds the link itself."""
    real = os.path.realpath(folder)
    visited = {str(parent) for parent in Path(real).parents} if visited is None else visited
    if real not in visited:
        visited.add(real)
        folders, files = contents(folder)
        yield from files
        for each in folders:
            yield from files_under(each, visited)


def has_picture_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot and _PICTURE.fullmatch(extension))


def is_picture(path: str) -> bool:
    """By its extension, or failing that by its first bytes. What cannot be read counts, so that it gets named."""
    if has_picture_extension(path):
        return True
    if _SIDECAR.fullmatch(path.rpartition(".")[2]):
        return False
    if not os.path.isfile(path):
        return not os.path.exists(path)
    try:
        with open(path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return True
