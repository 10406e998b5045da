"""Images that are not square."""

import json
from random import Random

import numpy as np
import pytest
import torch
from helpers import TINY_VIT, Run
from pictures import no_workers_left, noise, own_cache, pixels, tree  # noqa: F401
from PIL import Image

from ipu_core.cli import main
from ipu_core.config import InputError
from ipu_core.data import Preprocessing, fashion_mini
from ipu_core.data.images.augmentation import crop_box
from ipu_core.data.user_dataset import UserData
from ipu_core.models import ViT

NAMES = [f"{name}/{number}.png" for name in "ab" for number in range(10)]


@pytest.mark.parametrize(
    ("picture", "shorter", "resized", "corner"),
    [((30, 90), None, (8, 20), (0, 0)), ((30, 90), 10, (10, 30), (1, 5)), ((60, 40), 10, (30, 20), (11, 0))],
)
def test_a_picture_is_squeezed_or_cut_to_height_and_width(picture, shorter, resized, corner):
    image, (top, left) = Image.fromarray(noise("a", (*picture, 3))), corner
    expected = np.asarray(image.resize(resized[::-1], Image.BILINEAR))[top : top + 8, left : left + 20]
    np.testing.assert_allclose(Preprocessing(3, [8, 20], shorter).fit(image), expected.astype(int), atol=1)


def test_two_equal_sides_are_saved_as_one_and_others_as_a_list():
    assert Preprocessing(3, [8, 8]).to_json()["image_size"] == 8
    saved = Preprocessing(3, (8, 20), 8).to_json()
    assert saved["image_size"] == [8, 20] and Preprocessing.from_json(saved).shape == (3, 8, 20)
    with pytest.raises(InputError, match="Use 8 or more"):
        Preprocessing(3, (8, 20), 7)


def test_random_crops_have_about_the_shape_of_the_input():
    random = Random(0)
    for left, top, right, bottom in (crop_box(900, 700, 0.05, random, aspect=3) for _ in range(200)):
        assert 0 <= left < right <= 900 and 0 <= top < bottom <= 700
        assert 2.22 < (right - left) / (bottom - top) < 4.03
    assert crop_box(2, 2, 1, random, aspect=100) == (0, 0, 2, 1)


def test_stored_images_are_resized_and_augmented():
    data = fashion_mini(0, 1, image_size=[28, 14], random_crop=0.5, flip=True, auto_augment=True, workers=0)
    assert pixels(data.train, np.arange(9), draw=(0, 0)).shape == pixels(data.val, np.arange(9)).shape == (9, 1, 28, 14)


def test_a_users_oblong_images_size_the_model():
    dataset = torch.utils.data.TensorDataset(torch.zeros(2, 3, 8, 20), torch.arange(2))
    assert UserData(dataset, dataset, "own").model_arguments(()) == {"channels": 3, "image_size": (8, 20)}


def test_an_oblong_run_is_planned_evaluated_predicted_and_exported(tmp_path, capsys):
    root = tree(tmp_path / "photos", *NAMES, shape=(6, 13, 3))
    settings = [*TINY_VIT, "data=folder", f"data.root={root}", "data.image_size=[6,13]", "data.workers=0", "device=cpu"]
    settings += ["ipu.micro_batch=4", "epochs=1"]
    assert main(["plan", *settings]) == 0
    run = Run(tmp_path / "run", *settings)
    assert run.summary["preprocessing"]["image_size"] == [6, 13]

    def answer(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert answer("evaluate", run.folder, "--output", tmp_path / "scores")["val_loss"] == run.summary["val_loss"]
    model, image = ViT(3, (6, 13), 2, layers=2, width=16, mlp_width=16), noise(NAMES[0], (6, 13, 3))
    model.load_state_dict(run.weights)
    batch = image.transpose(2, 0, 1)[None]
    expected = model(torch.tensor(batch) / 127.5 - 1).softmax(1)[0, 0].item()
    assert answer("predict", run.folder, root / NAMES[0])[0]["probabilities"]["a"] == pytest.approx(expected, abs=1e-6)
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(run.folder), "--output", str(tmp_path / "model.onnx")]) == 0
    (exported,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(None, {"images": batch})
    assert exported[0, 0] == pytest.approx(expected, abs=1e-5)
