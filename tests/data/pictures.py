"""What the data tests share."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from ipu_core.data import folder
from ipu_core.data.images.loading import batches
from ipu_core.data.workers import stop_workers


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True, scope="module")
def no_workers_left():
    yield
    stop_workers()


def noise(name, shape=(8, 8, 3)):
    return np.random.RandomState(zlib.crc32(ascii(name).encode())).randint(256, size=shape, dtype=np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def tree(root, *names, shape=(8, 8, 3)):
    """A PNG under each name, whose pixels are `noise(name)`."""
    for name in names:
        write(root / name, encoded(noise(name, shape)))
    return root


def load(root, **keys):
    return folder(str(root), 0.5, 0.5, **{"workers": 0, **keys})


def pixels(split, rows=None, batch_size=5, draw=None):
    rows = np.arange(len(split)) if rows is None else rows
    return np.concatenate([images for images, _ in batches(split, rows, batch_size, draw)])


def samples(data, split, root):
    """Each file's class."""
    return {path[len(str(root)) + 1 :]: data.classes[label] for path, label in zip(split.images, split.labels)}
