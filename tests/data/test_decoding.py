import contextlib
import hashlib
import io
import json
import os
import random
import struct
import zlib

import numpy as np
import pytest
from pictures import encoded, load, no_workers_left, noise, own_cache, pixels, tree, write  # noqa: F401
from PIL import Image, ImageCms

from ipu_core.config import InputError
from ipu_core.data import Preprocessing, image_files
from ipu_core.data.images import checking

RGB = noise("rgb")
GREY = RGB[..., 0]
AS_RGB = np.dstack([GREY] * 3)
FLAT = np.full((8, 8, 3), (200, 100, 50), np.uint8)
MASK = GREY > 127
DEEP = GREY.astype(np.uint16) * 257
PHOTO = encoded(noise("photo", (64, 64, 3)), "JPEG")


def over_white(colours):
    return np.where(MASK[..., None], colours, 255)


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def frames(format):
    return encoded(FLAT, format, save_all=True, append_images=[Image.fromarray(RGB)])


def png(width, height, bits, scanlines):
    chunks = b"IHDR" + struct.pack(">IIBB3x", width, height, bits, 2), b"IDAT" + zlib.compress(scanlines), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def swapped_profile():
    """sRGB under another name, with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


ALPHA = (MASK * 255).astype(np.uint8)
# The file, what its owner sees, and the tolerance.
READABLE = {
    **{format: (encoded(RGB, format), RGB, 0) for format in ("PNG", "BMP", "TIFF", "PPM", "JPEG2000")},
    "WEBP": (encoded(RGB, "WEBP", lossless=True), RGB, 0),
    "progressive": (encoded(FLAT, "JPEG", progressive=True), FLAT, 2),
    "padded JPEG": (encoded(FLAT, "JPEG") + bytes(100), FLAT, 2),
    "camera's MPO": (frames("MPO"), FLAT, 2),
    "CMYK": (encoded(Image.new("CMYK", (8, 8), (55, 155, 205, 0)), "JPEG"), FLAT, 2),
    "CMYK black": (encoded(Image.new("CMYK", (8, 8), (0, 0, 0, 255)), "TIFF"), 0 * FLAT, 0),
    "Lab": (encoded(Image.fromarray(FLAT).convert("LAB"), "TIFF"), FLAT, 3),
    "grey": (encoded(GREY), AS_RGB, 0),
    "one bit": (encoded(MASK), over_white(0) ^ 255, 0),
    "16-bit PNG": (encoded(DEEP), AS_RGB, 0),
    "16-bit big-endian TIFF": (encoded(DEEP.astype(">u2"), "TIFF"), AS_RGB, 0),
    "48-bit PNG": (png(8, 8, 16, b"".join(b"\0" + row.repeat(2).tobytes() for row in RGB)), RGB, 0),
    "10-bit PGM": (b"P5 8 8 1023\n" + np.rint(GREY / 255 * 1023).astype(">u2").tobytes(), AS_RGB, 0),
    "float": (encoded(GREY.astype(np.float32) / 255, "TIFF"), AS_RGB, 0),
    "palette": (encoded(with_palette(np.arange(64).reshape(8, 8), RGB), "GIF"), RGB, 0),
    "clear palette": (encoded(with_palette(MASK, [(0, 0, 0), FLAT[0, 0]]), transparency=0), over_white(FLAT), 0),
    "clear colour": (encoded(FLAT * MASK[..., None], transparency=(0, 0, 0)), over_white(FLAT), 0),
    "clear 16-bit": (encoded(DEEP * MASK, transparency=0), over_white(AS_RGB), 0),
    "alpha": (encoded(np.dstack([RGB, ALPHA])), over_white(RGB), 0),
    "grey alpha": (encoded(np.dstack([GREY, ALPHA])), over_white(AS_RGB), 0),
    "partial alpha": (encoded(np.dstack([RGB, np.full_like(GREY, 51)])), 0.2 * RGB + 0.8 * 255, 1),
    "profile": (encoded(FLAT, icc_profile=swapped_profile()), FLAT[..., ::-1], 2),
    "damaged profile": (encoded(RGB, icc_profile=b"nonsense"), RGB, 0),
    "damaged EXIF": (encoded(FLAT, "JPEG", exif=b"Exif\0\0nonsense"), FLAT, 2),
}
UNUSABLE = {
    "empty": (b"", "is empty"),
    "web page": (b"<html>404</html>", "none of the formats"),
    "EPS": (encoded(RGB, "EPS"), "none of the formats"),
    "short JPEG": (PHOTO[:-500], "truncated"),
    "zeroed JPEG": (PHOTO[:-500] + bytes(500), "replaced by zeros"),
    "short PNG": (encoded(RGB)[:-60], "truncated"),
    "damaged PNG header": (encoded(RGB).replace(b"IHDR\0\0\0\x08", b"IHDR\0\0\0\x09"), "is damaged"),
    "short BMP": (encoded(RGB, "BMP")[:-9], "truncated"),
    **{f"{format} frames": (frames(format), "several frames") for format in ("GIF", "PNG", "TIFF", "WEBP")},
    "large": (png(12000, 12000, 8, b""), "more pixels than the limit"),
    "bomb": (png(10**6, 10**6, 8, b""), "more pixels than the limit"),
    "float to 255": (encoded(GREY.astype(np.float32), "TIFF"), "holds values from"),
    "NaN": (encoded(np.full((8, 8), np.nan, np.float32), "TIFF"), "holds values from nan"),
    "8 bits in 16": (encoded(GREY.astype(np.uint16)), "would be black"),
    "signed": (encoded(GREY.astype(np.int32) - 9, "TIFF"), "no agreed white"),
}


def shown(tmp_path, content, preprocessing=Preprocessing(3, 8)):  # noqa: B008
    return preprocessing.load(write(tmp_path / "picture.jpg", content)).transpose(1, 2, 0)


@pytest.mark.parametrize("name", READABLE)
def test_a_file_is_read_as_its_owner_sees_it_in_training_and_prediction(name, tmp_path):
    content, expected, tolerance = READABLE[name]
    image = shown(tmp_path, content)
    np.testing.assert_allclose(image, np.broadcast_to(expected, image.shape), atol=tolerance, rtol=0)
    write(tree(tmp_path / "set", "train/a/1.png", "train/b/1.png") / "val/a/1.jpg", content)
    np.testing.assert_equal(pixels(load(tmp_path / "set").val)[0].transpose(1, 2, 0), image)


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_is_refused_by_name_before_training_and_in_prediction(name, tmp_path):
    content, cause = UNUSABLE[name]
    path = write(tree(tmp_path, "a/1.png", "b/1.png") / "a/bad.jpg", content)
    for attempt in (lambda: Preprocessing(3, 8).load(path), lambda: load(tmp_path)):
        with pytest.raises(InputError, match=f"a/bad.jpg .*{cause}"):
            attempt()


def test_what_is_no_plain_file_or_is_huge_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "link.png").symlink_to("nowhere")
    os.truncate(write(tmp_path / "huge.png", b""), 2**30 + 1)
    for name, cause in dict(pipe="not a regular", link="link to nothing", huge="limit", absent="not exist").items():
        with pytest.raises(InputError, match=f"{name}.png .*{cause}"):
            Preprocessing(3, 8).load(tmp_path / f"{name}.png")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_once(format, tmp_path):
    across = GREY.T
    upright = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1], across, across[:, ::-1], across[::-1, ::-1]]
    for orientation, expected in enumerate([*upright, across[::-1]], 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        best = {"JPEG": dict(quality=100), "WEBP": dict(lossless=True)}.get(format, {})
        image = shown(tmp_path, encoded(GREY, format, exif=exif, **best), Preprocessing(1, 8))
        np.testing.assert_allclose(image[..., 0].astype(int), expected, atol=2)


def test_grey_is_luma_and_the_background_can_be_chosen(tmp_path):
    image = shown(tmp_path, encoded(np.dstack([RGB, ALPHA])), Preprocessing(1, 8, background=7))
    np.testing.assert_allclose(image[..., 0], np.where(MASK, RGB @ [0.299, 0.587, 0.114], 7), atol=0.51)


@pytest.mark.parametrize(("size", "resized", "corner"), [((50, 30), (26, 16), (7, 2)), ((9, 21), (16, 37), (2, 12))])
def test_evaluation_is_a_resize_and_then_a_centre_crop(size, resized, corner, tmp_path):
    image = Image.fromarray(noise("wide", (*size[::-1], 3)))
    expected = np.asarray(image.resize(resized, Image.BILINEAR))[corner[1] :, corner[0] :][:12, :12]
    np.testing.assert_allclose(shown(tmp_path, encoded(image), Preprocessing(3, 12, 16)), expected.astype(int), atol=1)


def test_a_large_jpeg_decoded_small_is_close_to_one_decoded_whole(tmp_path):
    content = encoded(Image.fromarray(RGB).resize((640, 480), Image.BICUBIC), "JPEG", quality=95)
    expected = np.asarray(Image.open(io.BytesIO(content)).resize((16, 16), Image.BILINEAR))
    assert np.abs(shown(tmp_path, content, Preprocessing(3, 16)) - expected.astype(int)).mean() < 1


def test_any_damage_gives_an_image_or_an_input_error(tmp_path):
    draw, contents = random.Random(0), [content for content, _, _ in READABLE.values()]
    read = 0
    for _ in range(400):
        content = bytearray(draw.choice(contents))
        content[draw.randrange(len(content))] = draw.randrange(256)
        with contextlib.suppress(InputError):
            checking._check(str(write(tmp_path / "checked", content)), full=False)
        with contextlib.suppress(InputError):
            assert shown(tmp_path, content).shape == (8, 8, 3)
            read += 1
    assert 0 < read < 400


LARGE = noise("large", (150, 150, 3))
JPEG, PNG = encoded(LARGE, "JPEG", quality=100), encoded(LARGE)
COMMENT, TEXT = b"\xff\xfe\0\3x", b"\0\0\0\3tEXta\0b" + struct.pack(">I", zlib.crc32(b"tEXta\0b"))
ORDINARY = {
    "JPEG": JPEG,
    "progressive": encoded(LARGE, "JPEG", quality=100, progressive=True),
    "thumbnail": encoded(LARGE, "JPEG", quality=100, exif=b"Exif\0\0" + PHOTO),
    "long profile": encoded(LARGE, "JPEG", icc_profile=bytes(99999)),
    "64 segments": JPEG[:2] + COMMENT * 60 + JPEG[2:],
    "PNG": PNG,
    "64 chunks": PNG[:33] + TEXT * 63 + PNG[33:],
}
UNUSUAL = {
    "stray bytes": JPEG[:20] + b"\0\0" + JPEG[20:],
    "trailer": JPEG + b"trailer",
    "65 segments": JPEG[:2] + COMMENT * 61 + JPEG[2:],
    "65 chunks": PNG[:33] + TEXT * 64 + PNG[33:],
    "16-bit grey": encoded(LARGE[..., 0].astype(np.uint16) * 257),
    "BMP": encoded(LARGE, "BMP"),
}


@pytest.mark.parametrize("name", [*ORDINARY, *UNUSUAL])
def test_the_quick_check_hashes_the_bytes_that_released_runs_hashed(name, tmp_path):
    content = {**ORDINARY, **UNUSUAL}[name]
    hashed = content[:8192] + content[-8192:] if name in ORDINARY else content
    digest = hashlib.blake2b(hashed, digest_size=8, salt=struct.pack("<Q", len(content))).digest()
    facts = checking._check(str(write(tmp_path / "picture", content)), full=False)
    assert facts == (int.from_bytes(digest, "little"), 150, name in UNUSUAL)


def test_preprocessing_survives_json_and_damage_is_refused():
    saved = json.loads(json.dumps(Preprocessing(3, 224, 256, 0).to_json()))
    assert Preprocessing.from_json(saved) == Preprocessing.from_json({**saved, "mean": 0, "std": 1})
    assert Preprocessing.from_json(saved) == Preprocessing(3, 224, 256, 0)
    for damaged in ({}, [], {**saved, "channels": "3"}, {**saved, "blur": 1}, {**saved, "eval_resize": 8}):
        with pytest.raises(InputError):
            Preprocessing.from_json(damaged)


def test_the_files_to_predict(tmp_path):
    tree(tmp_path, "in/b.PNG", "in/deep/a", "in/._b.PNG", "in/__MACOSX/c.png", "in/notes.txt", ".named", "no/.x.png")
    found = image_files([tmp_path / "in", str(tmp_path / ".named")])
    assert found == [tmp_path / name for name in ("in/b.PNG", "in/deep/a", ".named")]
    for name, message in (("no", "holds no image"), ("absent", "does not exist")):
        with pytest.raises(InputError, match=message):
            image_files([tmp_path / name])
