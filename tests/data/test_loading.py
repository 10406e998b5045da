import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from helpers import options, python
from pictures import load, no_workers_left, noise, own_cache, pixels, tree  # noqa: F401
from PIL import Image

from ipu_core.config import InputError
from ipu_core.data import fashion_mini, synthetic, workers
from ipu_core.data.images.augmentation import crop_box
from ipu_core.data.images.loading import batches
from ipu_core.data.images.policy import OPERATIONS
from ipu_core.data.loader import batches_for

ALL = dict(random_crop=0.1, flip=True, auto_augment=True)
ROWS = np.random.RandomState(0).permutation(150)


def generated(channels=3, **keys):
    return synthetic(150, 10, channels, 12, 3, 0.5, 0.5, **{"workers": 0, **keys})


def test_nothing_is_augmented_unasked_or_in_evaluation():
    plain, augmented = generated(), generated(**ALL)
    np.testing.assert_equal(pixels(plain.train, ROWS, draw=(0, 0)), plain.train.images[ROWS])
    np.testing.assert_equal(pixels(augmented.train), plain.train.images)
    np.testing.assert_equal(pixels(augmented.val, draw=(0, 0)), plain.val.images)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("key", ALL)
def test_each_key_changes_images_in_memory(key, channels):
    split = generated(channels, **{key: ALL[key]}).train
    changed = (pixels(split, draw=(0, 0)) != split.images).any(axis=(1, 2, 3))
    assert changed.mean() > 0.35


def test_a_flip_mirrors_all_channels_of_half_of_the_images():
    split = generated(5, flip=True).train
    images = pixels(split, draw=(0, 0))
    kept, mirrored = ((images == each).all(axis=(1, 2, 3)) for each in (split.images, split.images[..., ::-1]))
    assert (kept ^ mirrored).all() and abs(mirrored.sum() - 75) < 4 * 150**0.5 / 2


def test_pixels_follow_from_seed_epoch_and_row_alone():
    split = generated(**ALL).train
    expected = pixels(split, draw=(1, 2))
    for count, size, start in ((0, 7, 31), (1, 140, 0), (2, 1, 100), ("auto", 32, 5)):
        found = pixels(dataclasses.replace(split, workers=count), ROWS[start:], size, draw=(1, 2))
        np.testing.assert_equal(found, expected[ROWS[start:]])
    for draw in ((2, 2), (1, 3), (2, 1)):
        assert (pixels(split, draw=draw) != expected).any(axis=(1, 2, 3)).mean() > 0.9


def test_files_and_memory_give_the_same_augmented_pixels(tmp_path):
    names = ["train/a/1.png", "train/b/1.png", "val/a/1.png"]
    split = load(tree(tmp_path, *names), image_size=11, **ALL).train
    in_memory = dataclasses.replace(split, images=np.stack([noise(name).transpose(2, 0, 1) for name in names[:2]]))
    np.testing.assert_equal(pixels(split, draw=(0, 0)), pixels(in_memory, draw=(0, 0)))


def test_crops_span_the_areas_and_shapes_and_stay_inside():
    random = Random(0)
    left, top, right, bottom = np.array([crop_box(400, 400, 0.05, random) for _ in range(2000)]).T
    areas, ratios = (right - left) * (bottom - top) / 400**2, (right - left) / (bottom - top)
    np.testing.assert_allclose(
        [areas.min(), areas.max(), ratios.min(), ratios.max()], [0.05, 1, 0.75, 1.333], atol=0.02
    )
    np.testing.assert_allclose([(left + right).mean(), (top + bottom).mean()], 400, atol=10)
    for width, height in [(1, 1), (1, 500), (500, 2), (7, 5)] * 50:
        left, top, right, bottom = crop_box(width, height, random.random(), random)
        assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_the_policy_changes_a_picture_but_not_its_shape(name):
    before = noise("dull", (32, 32, 3)) // 2 + 40
    after = np.asarray(OPERATIONS[name](Image.fromarray(before), 0.7))
    assert after.shape == before.shape and (after != before).mean() > 0.3


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("keys", [{}, ALL], ids=["plain", "augmented"])
def test_the_poptorch_loader_gives_the_same_samples(keys, asynchronous):
    data, sizes = generated(**keys), options(iterations=2, accumulation=3, replicas=2)
    made = batches_for(sizes, 4, data, "train", ROWS[:144], (0, 1), asynchronous)
    expected = [tuple(map(torch.tensor, batch)) for batch in batches(data.train, ROWS[:144], 48, draw=(0, 1))]
    torch.testing.assert_close(list(made), expected)
    assert (len(expected), expected[0][1].tolist()) == (3, data.train.labels[ROWS[:48]].tolist())


def test_means_must_fit_the_channels():
    with pytest.raises(InputError, match=r"data.std has 3 values, but the images have 1 channel\."):
        fashion_mini([0.5], [1, 1, 1])


def test_workers_serve_again_unless_abandoned_and_never_run_far_ahead():
    first = set(workers.results(os.getpid, [()] * 9, 2))
    assert len(first) == 2 and os.getpid() not in first
    jobs = iter([()] * 1000)
    abandoned = workers.results(os.getpid, jobs, 2)
    assert next(abandoned) in first and len(list(jobs)) > 980
    abandoned.close()
    assert not any(map(is_running, first))


def test_a_worker_outlasts_polite_signals_and_its_death_is_an_error():
    (pid,) = workers.results(os.getpid, [()], 1)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        list(workers.results(divmod, [(1, 0)], 1))
    assert list(workers.results(os.getpid, [()], 1)) == [pid]
    with pytest.raises(RuntimeError, match="died with exit code 7"):
        list(workers.results(os._exit, [(7,)], 1))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


KILLED = """
import os, time
from ipu_core.data.workers import results
pids = list(results(os.getpid, [(), ()], 2))
if os.fork() == 0:  # It outlives its parent, and must not keep the workers alive.
    os.read(0, 1)
    os._exit(0)
busy = results(time.sleep, [(0,), (600,)], 1)
next(busy)
print(*pids, flush=True)
next(busy)
"""


def test_busy_and_idle_workers_end_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pids = parent.stdout.readline().decode().split()
        alive = list(map(is_running, pids))
        parent.kill()
        deadline = time.monotonic() + 60
        while any(map(is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert (alive, list(map(is_running, pids))) == ([True, True], [False, False])


def test_batches_need_no_ml_framework(tmp_path):
    program = "import sys, ipu_core.data.images.loading; print({'torch', 'tensorflow'} & set(sys.modules))"
    assert python("-c", program, cwd=tmp_path).stdout == "set()\n"
