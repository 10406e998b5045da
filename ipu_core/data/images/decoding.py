"""Decoding an image file to the 8-bit picture that a viewer would show."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import warnings
from typing import Any, BinaryIO, Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ipu_core.config import InputError
from ipu_core.config.printing import printable

MAX_PIXELS = 2**27
MAX_BYTES = 2**30
JPEG_END = b"\xff\xd9"

# Pillow reads more, but EPS runs Ghostscript, and others have no signature or no agreed brightness.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_OTHER_FORMATS = ("TIFF", "WEBP", "JPEG2000", "AVIF")
_TIFF_BITS, _TIFF_PHOTOMETRIC = 258, 262
_TOO_LARGE = f"has more pixels than the limit of {MAX_PIXELS:,}"


class UnusableImage(InputError):
    """Its message is the file's path, then the cause."""


class _Refusal(Exception):
    pass


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the open file and its length. Any error in the block becomes an `UnusableImage` that names the file."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise _Refusal("is not a regular file")
        if not 0 < status.st_size <= MAX_BYTES:
            raise _Refusal(f"is larger than the limit of {MAX_BYTES:,} bytes" if status.st_size else "is empty")
        with open(path, "rb", buffering=io.DEFAULT_BUFFER_SIZE) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of odd metadata, and of sizes that we limit ourselves.
            yield file, status.st_size
    except Exception as error:  # Pillow's readers raise nearly every kind on damaged files.
        raise UnusableImage(printable(f"{os.fspath(path)} {_cause(error, path)}.")) from error


def open_image(file: BinaryIO) -> Image.Image:
    """Read the header and refuse what it shows to be unusable. Pillow decodes no pixels until they are asked for."""
    try:
        image = Image.open(file, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        Image.init()  # Slow, since it imports every plugin.
        image = Image.open(file, formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise _Refusal(_TOO_LARGE)
    # An MPO is a camera's JPEG, whose further frames are previews or depth maps.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise _Refusal("has several frames or pages: save the one that is meant as a file of its own")
    if image.format == "JPEG" and _ends_in_zeros(file):
        raise _Refusal("is cut short: its end has been replaced by zeros")
    return image


def _ends_in_zeros(file: BinaryIO) -> bool:
    """An interrupted copy leaves zeros at the end. A JPEG decoder would take them for part of the picture."""
    after_header = file.tell()
    file.seek(-16, os.SEEK_END)
    if any(file.read()):
        return False
    file.seek(after_header)
    return JPEG_END not in file.read()


def as_shown(image: Image.Image, channels: int, background: int) -> Image.Image:
    """Decode the image, and make it upright, opaque, and sRGB or grey."""
    image.load()
    profile = image.info.get("icc_profile")
    tiff_tags = getattr(image, "tag_v2", {})
    deep = image.mode[0] in "IF"
    white = _white_level(image, tiff_tags) if deep else 255
    image = _upright(image)
    alpha = None
    if deep:
        image, alpha = _eight_bits(image, white, inverted=tiff_tags.get(_TIFF_PHOTOMETRIC) == 0 and white > 1)
    elif image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info:
        grey = image.mode in ("1", "L", "LA")
        image = image.convert("RGBA")
        image, alpha = image.convert("L" if grey else "RGB"), image.getchannel("A")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode) if profile else None
    if transform:
        image = transform.apply(image)
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return Image.composite(image, Image.new(mode, image.size, (background,) * channels), alpha) if alpha else image


def _cause(error: Exception, path: str | os.PathLike[str]) -> str:
    if isinstance(error, _Refusal):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "is damaged, or in none of the formats that we read (JPEG, PNG, BMP, GIF, TIFF, WebP and a few more)"
    if isinstance(error, FileNotFoundError):
        return "is a link to nothing" if os.path.islink(path) else "does not exist"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read: {error.strerror}"
    return f"cannot be decoded: {str(error).rstrip('.') or type(error).__name__}"


def _upright(image: Image.Image) -> Image.Image:
    try:
        orientation = image.getexif().get(0x0112, 1)
    except Exception:  # Viewers show a picture with damaged metadata as it is stored.
        return image
    if orientation == 1:
        return image
    # Only the orientation is handed on, since Pillow rewrites the other tags and fails on malformed ones.
    bare = image.copy()
    bare.info = {name: value for name, value in image.info.items() if name == "transparency"}
    bare.getexif()[0x0112] = orientation
    return ImageOps.exif_transpose(bare) or bare


def _white_level(image: Image.Image, tiff_tags: Any) -> int:
    if image.mode == "F":
        return 1
    if image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        return 2 ** tiff_tags.get(_TIFF_BITS, (16,))[0] - 1
    raise _Refusal("holds signed or 32-bit integers, which have no agreed white: save it with 8 or 16 unsigned bits")


def _eight_bits(image: Image.Image, white: int, inverted: bool) -> tuple[Image.Image, Image.Image | None]:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white and a float one black."""
    values = np.asarray(image).astype(np.float32)
    low, high = values.min(), values.max()
    slack = white / 510  # What rounds into the range.
    if not -slack < low <= high < white + slack:
        raise _Refusal(f"holds values from {low:g} to {high:g}, but only 0 (black) to {white} (white) have a meaning")
    if white == 65535 and 0 < high <= 255:
        raise _Refusal("has 16 bits but no value above 255, so it would be black: rescale it, or save it with 8 bits")
    grey = np.rint((white - values if inverted else values) * (255 / white)).astype(np.uint8)
    clear = image.info.get("transparency")
    return Image.fromarray(grey), None if clear is None else Image.fromarray(values != clear)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """None for sRGB itself, and for a damaged or unfitting profile, which viewers ignore too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
