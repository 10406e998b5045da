"""Several labels or a number for an image, and the test split."""

import numpy as np
import pytest
from pictures import no_workers_left, own_cache  # noqa: F401

from ipu_core.config import InputError
from ipu_core.data import fashion_mini, synthetic


@pytest.mark.parametrize(("kind", "dtype"), [("class", np.int64), ("labels", np.float32), ("number", np.float32)])
def test_synthetic_targets_of_each_kind_can_be_told_from_the_images(kind, dtype):
    data = synthetic(2000, 9, 1, [8, 12], 4, 0, 1, test_samples=100, target_kind=kind)
    images, targets = next(data.batches("test", np.arange(100), 100, None))
    example = data.example("test")[1]
    assert (targets.dtype, example.dtype, example.shape[1:]) == (dtype, dtype, targets.shape[1:])
    np.testing.assert_equal(targets, data.targets("test"))
    assert data.model_arguments(())["classes"] == (1 if kind == "number" else 4)
    train, test = (np.c_[each.reshape(len(each), -1), np.ones(len(each))] for each in (data.train.images, images))
    fitted = np.linalg.lstsq(train, data.targets("train"), rcond=None)[0]
    assert np.mean((test @ fitted - targets) ** 2) < 0.25 * targets.var()


def test_a_set_of_classes_gives_one_label_each_and_no_numbers():
    classes, flags = (fashion_mini(0, 1, kind, train_samples=30).targets("train") for kind in ("class", "labels"))
    np.testing.assert_equal(flags, np.eye(10)[classes])
    with pytest.raises(InputError, match=r"needs a number for each image, but fashion_mini .* has classes"):
        fashion_mini(0, 1, "number")
    with pytest.raises(InputError, match="needs next_token targets"):
        fashion_mini(0, 1, "next_token")
