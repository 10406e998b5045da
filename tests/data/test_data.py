import contextlib
import functools
import gzip
import hashlib
import http.server
import random
import struct
import threading

import numpy as np
import pytest

from ipu_core.config import InputError
from ipu_core.data import fashion_mini, fashion_mnist
from ipu_core.data.embedded.make_fashion_mini import subset
from ipu_core.data.images import fashion
from ipu_core.data.images.idx import parse_idx
from ipu_core.data.order import evaluation_rows, training_rows

IMAGES = np.arange(3 * 4 * 4, dtype=np.uint8).reshape(3, 4, 4)
LABELS = np.array([9, 0, 4], dtype=np.uint8)
needs_debian = pytest.mark.skipif(not fashion._DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


CONTENTS = {name: idx(IMAGES if "images" in name else LABELS) for name in fashion._SHA256}


def write_files(folder, suffix=".gz", pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in CONTENTS.items():
        (folder / f"{name}{suffix}").write_bytes(pack(content))
    return folder


def load(root=None):
    return fashion_mnist(root and str(root), mean=0.0, std=1.0)


def test_the_embedded_images_are_balanced():
    data = fashion_mini(0.0, 1.0)
    assert (data.train.images.shape, data.val.images.shape) == ((6000, 1, 28, 28), (1000, 1, 28, 28))
    assert (set(np.bincount(data.train.labels)), set(np.bincount(data.val.labels))) == ({600}, {100})


@needs_debian
def test_the_embedded_images_are_what_the_script_makes_from_the_real_ones():
    with np.load(fashion.EMBEDDED) as embedded:
        np.testing.assert_equal(dict(embedded), subset(None))


@needs_debian
def test_the_checksums_and_the_reader_agree_with_the_real_files():
    for name, checksum in fashion._SHA256.items():
        assert hashlib.sha256(gzip.decompress((fashion._DEBIAN / f"{name}.gz").read_bytes())).hexdigest() == checksum
    data = load()
    assert (len(data.train), len(data.val), data.train.labels[:4].tolist()) == (60000, 10000, [9, 0, 0, 3])
    assert data.train.images.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize(
    ("below", "suffix", "pack"),
    [("", ".gz", gzip.compress), ("", "", bytes), ("", ".gz", bytes), ("FashionMNIST/raw", "", bytes)],
)
def test_a_root_as_people_have_it(below, suffix, pack, tmp_path):
    write_files(tmp_path / below, suffix, pack)
    data = load(tmp_path)
    np.testing.assert_equal((data.val.images[:, 0], data.val.labels), (IMAGES, LABELS))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte.gz", None, "lacks train-images-idx3-ubyte"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES))[:-9], "Cannot read .*train-images"),
        ("train-images-idx3-ubyte.gz", b"<html>Not found</html>", "train-images.* is not an IDX file"),
        ("t10k-images-idx3-ubyte.gz", idx(IMAGES)[:-1], "t10k-images.* is damaged"),
        ("t10k-images-idx3-ubyte.gz", idx(IMAGES[:, :2, :2]), "differ in size"),
        ("t10k-labels-idx1-ubyte.gz", idx(LABELS[:2]), "has 3 images, but .* has 2 labels"),
        ("t10k-labels-idx1-ubyte.gz", idx(LABELS + 1), "has the label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_root_is_refused_and_never_swapped_for_another_copy(name, content, message, tmp_path):
    path = write_files(tmp_path) / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_the_parser_reads_or_refuses_any_damage():
    draw = random.Random(0)
    for _ in range(500):
        content = bytearray(idx(IMAGES))
        content[draw.randrange(20)] = draw.randrange(256)
        content = bytes(content[: draw.choice([len(content), draw.randrange(len(content))])])
        with contextlib.suppress(InputError):
            assert idx(parse_idx(content, 3, "file")) == content


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback as the only source of the files."""
    folder = write_files(tmp_path / "mirror")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(folder))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion, "_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion, "_DEBIAN", tmp_path / "debian")
        monkeypatch.setattr(fashion, "_SHA256", {k: hashlib.sha256(v).hexdigest() for k, v in CONTENTS.items()})
        yield folder
        server.shutdown()


def test_a_download_is_cached_and_a_damaged_cache_is_mended(mirror, tmp_path):
    load()
    for name in list(CONTENTS)[1:]:
        (mirror / f"{name}.gz").unlink()
    (tmp_path / "cache/fashion-mnist/train-images-idx3-ubyte.gz").write_bytes(b"cut short")
    np.testing.assert_equal(load().train.images[:, 0], IMAGES)


@pytest.mark.parametrize(
    ("content", "message"), [(idx(IMAGES + 1), "checksum"), (None, "404")], ids=["wrong", "absent"]
)
def test_a_bad_download_says_where_we_looked_and_keeps_nothing(content, message, mirror, tmp_path):
    path = mirror / "train-images-idx3-ubyte.gz"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(InputError, match=f"neither .*debian nor .*cache.*{message}.*data.root"):
        load()
    assert not list((tmp_path / "cache/fashion-mnist").iterdir())


def test_the_training_order_follows_from_seed_and_epoch():
    orders = {(seed, epoch): training_rows(50, seed, epoch).tolist() for seed in range(3) for epoch in range(3)}
    assert all(sorted(order) == list(range(50)) for order in orders.values())
    assert len(set(map(tuple, orders.values()))) == 9
    # Published runs depend on this order, whatever NumPy's version.
    assert orders[1, 2][:6] == [33, 46, 23, 5, 13, 49]


def test_evaluation_rows_are_all_rows_and_less_than_a_batch_of_padding():
    for samples in range(1, 20):
        for batch in range(1, 30):
            rows = evaluation_rows(samples, batch)
            assert rows[:samples].tolist() == list(range(samples))
            assert (len(rows) % batch, len(rows) - samples < batch, rows.max()) == (0, True, samples - 1)
