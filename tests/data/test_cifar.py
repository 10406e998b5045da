import functools
import gzip
import hashlib
import http.server
import io
import pickle
import tarfile
import threading

import numpy as np
import pytest
from pictures import encoded, no_workers_left, noise, pixels, write  # noqa: F401

from ipu_core.config import InputError
from ipu_core.data import cifar10
from ipu_core.data.images import cifar
from ipu_core.data.images.cifar_batches import parse_batch

IMAGES = noise("cifar", (60, 3, 32, 32))
LABELS = np.arange(60) * 7 % 10
NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
PARTS = dict(zip(NAMES, zip(np.split(IMAGES.reshape(60, -1), 6), np.split(LABELS, 6))))
BINARY = {f"cifar-10-batches-bin/{k}.bin": np.c_[y, x].astype(np.uint8).tobytes() for k, (x, y) in PARTS.items()}


def python2_pickle(images, labels):
    """The opcodes of the published files, whose strings are bytes."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\nM\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89T\x00\x78\x00\x00%btbU\x06labels](%beu."
    ) % (images.tobytes(), b"".join(b"K%c" % label for label in labels.tolist()))


PYTHON = {f"cifar-10-batches-py/{name}": python2_pickle(*part) for name, part in PARTS.items()}


def packed(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


ARCHIVE = packed(PYTHON)


def load(root=None, **keys):
    return cifar10(root and str(root), [0.4, 0.5, 0.6], 1.0, **keys)


def assert_whole(data):
    np.testing.assert_equal((data.train.images, data.train.labels), (IMAGES[:50], LABELS[:50]))
    np.testing.assert_equal((data.val.images, data.val.labels), (IMAGES[50:], LABELS[50:]))


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A server on loopback as the only source of the archive."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(tmp_path / "mirror"))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cifar, "_URL", f"http://127.0.0.1:{server.server_port}/archive")
        monkeypatch.setattr(cifar, "_SHA256", hashlib.sha256(ARCHIVE).hexdigest())
        yield tmp_path / "mirror/archive"
        server.shutdown()


@pytest.mark.parametrize(("kind", "files"), [("python", PYTHON), ("binary", BINARY)], ids=["python", "binary"])
def test_an_archive_packed_or_unpacked(kind, files, tmp_path):
    archive = write(tmp_path / f"packed/cifar-10-{kind}.tar.gz", packed({"../readme.html": b"", **files}))
    batches = [write(tmp_path / "unpacked" / name, content) for name, content in files.items()][0].parent  # noqa: RUF015
    for root in (archive, archive.parent, batches, batches.parent):
        assert_whole(load(root))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_unpickler_agrees_with_pickle_in_every_protocol():
    batch = pickle.loads(PYTHON["cifar-10-batches-py/test_batch"], encoding="bytes")
    for protocol in range(2, 6):
        for order in "CF":
            content = pickle.dumps({**batch, b"data": batch[b"data"].copy(order)}, protocol)
            np.testing.assert_equal(parse_batch(content, "batch").images, IMAGES[50:])


def test_a_pickle_runs_no_code(tmp_path):
    with pytest.raises(InputError, match="we run no code"):
        parse_batch(f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR.".encode(), "batch")
    assert not (tmp_path / "made").exists()


def with_batch(**batch):
    return packed({**PYTHON, "cifar-10-batches-py/test_batch": pickle.dumps(batch)})


def claiming(size):
    member = tarfile.TarInfo("test_batch")
    member.size = size
    return gzip.compress(member.tobuf())


FAULTY = {
    "is damaged": ARCHIVE[:-5000],
    "CRC": ARCHIVE[:-8] + bytes(8),
    "no tar archive": b"<html>",
    "lacks data_batch_1": packed(dict(list(PYTHON.items())[1:])),
    "test_batch.bin is not .* whole records": packed({**BINARY, "test_batch.bin": bytes(5000)}),
    "labels are not all": with_batch(data=IMAGES[0].reshape(1, -1), labels=[10]),
    "2 labels": with_batch(data=IMAGES[0].reshape(1, -1), labels=[1, 2]),
    "not bytes": with_batch(data=np.array([None]), labels=[1]),
    "lacks the array": with_batch(data=IMAGES[0].reshape(1, -1), fine_labels=[1]),
    "test_batch is too large": claiming(2**27),
    "tgz is too large": claiming(2**32),
    "unpack it first": packed({f"{number}.png": b"" for number in range(1001)}),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_archive_is_refused(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "cifar.tgz", FAULTY[message]))


def test_a_root_without_it_says_where_we_looked_and_nothing_is_downloaded(mirror, tmp_path):
    write(mirror, ARCHIVE)
    for root, message in ((tmp_path, "we looked .*cifar-10-batches-bin"), (tmp_path / "absent", "does not exist")):
        with pytest.raises(InputError, match=f"{message}.*It must be cifar-10-python.tar.gz"):
            load(root)


def test_a_download_is_checked_cached_and_mended(mirror, tmp_path):
    with pytest.raises(InputError, match=r"not at .*cache/cifar-10.*404.*Set data.root"):
        load()
    write(mirror, packed(BINARY))
    with pytest.raises(InputError, match="checksum"):
        load()
    assert not list((tmp_path / "cache/cifar-10").iterdir())
    write(mirror, ARCHIVE)
    write(tmp_path / "cache/cifar-10/cifar-10-python.tar.gz", b"cut short")
    assert_whole(load())
    mirror.unlink()
    assert_whole(load())


def test_class_folders_are_cached_until_they_change(tmp_path, monkeypatch):
    for row, (image, label) in enumerate(zip(IMAGES, LABELS)):
        name = f"set/{'train' if row < 50 else 'test'}/{cifar.CLASSES[label]}/{row:02}.png"
        path = write(tmp_path / name, encoded(image.transpose(1, 2, 0)))
    first = load(tmp_path / "set")
    order = np.argsort(LABELS[:50], kind="stable")
    np.testing.assert_equal((first.train.images, first.train.labels), (IMAGES[order], LABELS[order]))
    with monkeypatch.context() as patch:
        patch.delattr(cifar, "_decode")
        assert load(tmp_path / "set").record == first.record
    write(path, encoded(noise("small")))
    with pytest.raises(InputError, match=r"59.png is not 32 x 32"):
        load(tmp_path / "set")
    path.parent.rename(path.parent.with_name("lorry"))
    with pytest.raises(InputError, match=r"lorry.*use data=folder"):
        load(tmp_path / "set")


def test_a_resized_subset(tmp_path):
    data = load(write(tmp_path / "cifar.tgz", ARCHIVE), image_size=48, train_samples=20, val_samples=3, workers=0)
    assert (set(np.bincount(data.train.labels)), data.image_size) == ({2}, 48)
    assert pixels(data.val).shape == (3, 3, 48, 48)
    assert data.record != load(tmp_path / "cifar.tgz").record
