"""`evaluate`, `predict` and `export` for the tasks on images that are not classification."""

import importlib.util

import numpy as np
import pytest
import torch
from helpers import TINY_DATA
from inference_helpers import trained
from PIL import Image

from ipu_core.data import synthetic
from ipu_core.models import CNN


@pytest.mark.parametrize(("task", "kind", "outputs"), [("multilabel", "labels", 3), ("regression", "number", 1)])
def test_a_run_is_scored_again_predicts_and_exports(task, kind, outputs, command, tmp_path):
    sizes = ["data.classes=3", "data.test_samples=11", "data.image_size=[17,20]", "epochs=2"]
    run = trained(tmp_path / "run", *TINY_DATA, *sizes, f"task={task}")
    for split in ("val", "test"):
        text = command("evaluate", run.folder, "--split", split).out
        assert f"{split}_loss {run.summary[f'{split}_loss']:.6f} (as recorded)" in text and ".png" in text

    data, model = synthetic(300, 5, 3, (17, 20), 3, 0, 1, target_kind=kind), CNN(3, (17, 20), outputs, False).eval()
    model.load_state_dict(run.weights)
    images, numbers = data.val.images, data.train.labels
    raw = model((torch.tensor(images) / 255 - 0.5) / 0.25).detach()
    expected = raw.sigmoid().numpy() if kind == "labels" else raw[:, 0].numpy() * numbers.std() + numbers.mean()
    files = [tmp_path / f"{number}.png" for number in range(5)]
    for file, image in zip(files, images):
        Image.fromarray(image.transpose(1, 2, 0)).save(file)
    results = command("predict", run.folder, *files, "--json").json
    found = [each["value"] if kind == "number" else [each["probabilities"][x] for x in "012"] for each in results]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for line, row in zip(command("predict", run.folder, *files).out.splitlines(), expected):
        cells = line.split("\t")[1:]
        if kind == "number":
            assert list(map(float, cells)) == pytest.approx([row], abs=1e-5)
        else:
            assert sorted(map(int, cells[::2])) == np.flatnonzero(row >= 0.5).tolist()
    assert "--decimal does not apply" in command("predict", run.folder, *files, "--decimal", "comma").err

    if importlib.util.find_spec("onnxruntime"):
        assert command("export", run.folder).code == 0
        session = importlib.import_module("onnxruntime").InferenceSession(run.folder / "model.onnx")
        np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-5)
