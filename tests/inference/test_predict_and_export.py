"""`ipu-core predict` and `ipu-core export`."""

import importlib.util
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, python
from inference_helpers import CLASSES, file_hashes, trained
from PIL import Image
from torch import nn

from ipu_core import models
from ipu_core.cli import predict
from ipu_core.data import Preprocessing, synthetic

needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime")

# All that it knows of the run is in the ONNX file.
WITHOUT_OUR_PACKAGE = """
import json, sys
sys.modules["ipu_core"] = sys.modules["torch"] = None
import numpy as np, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
classes, rule = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])

def load(path):
    image, size, shorter = Image.open(path).convert("RGB"), rule["image_size"], rule["eval_resize"]
    shape = [side * shorter // min(image.size) if shorter else size for side in image.size]
    left, top = (round((side - size) / 2) for side in shape)
    return np.asarray(image.resize(shape, Image.BILINEAR).crop((left, top, left + size, top + size))).transpose(2, 0, 1)

(rows,) = session.run(None, {"images": np.stack([load(path) for path in sys.argv[2:]])})
print(json.dumps([dict(zip(classes, row)) for row in rows.tolist()]))
"""


def assert_onnxruntime_agrees(command, run, pictures, folder, tolerance=1e-5):
    assert command("export", run, "--output", folder).code == 0
    ours = command("predict", run, pictures, "--json").json
    done = python("-c", WITHOUT_OUR_PACKAGE, folder / "model.onnx", *(each["file"] for each in ours), cwd=folder)
    assert done.returncode == 0, done.stderr
    theirs = json.loads(done.stdout)
    assert [max(row, key=row.get) for row in theirs] == [each["class"] for each in ours]
    for row, each in zip(theirs, ours):
        assert row == pytest.approx(each["probabilities"], abs=tolerance)
    return ours


def synthetic_pictures(folder, size):
    folder.mkdir()
    for number, image in enumerate(synthetic(10, 37, 3, size, 10, 0, 1).val.images):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{number:02}.png")
    return folder


def accuracy(results):
    return np.mean([each["class"] == str(number % 10) for number, each in enumerate(results)])


def test_predictions_are_plain_pytorchs_in_float32(photo_run, photos, command):
    results = command("predict", photo_run.folder, photos, "--json").json
    assert len(results) == 90 and all(set(each) == {"file", "class", "probabilities"} for each in results)
    model = models.ViT(3, 8, 3, layers=2, width=16, mlp_width=16, heads=2).eval()
    model.load_state_dict(photo_run.weights)
    centre = (2 * 19 / 13, 1.4, 10 * 19 / 13, 12.6)  # 8 x 8 of the 13 x 10 that 19 x 14 becomes.
    images = np.stack([Image.open(each["file"]).resize((8, 8), Image.BILINEAR, centre) for each in results])
    inputs = torch.tensor((images / 255 - [0.3, 0.4, 0.5]) / 0.2).float().permute(0, 3, 1, 2)
    for each, row in zip(results, model(inputs).softmax(1).tolist()):
        assert each["probabilities"] == pytest.approx(dict(zip(CLASSES, row)), abs=1e-5)
        assert each["class"] == CLASSES[np.argmax(row)]


def test_unusable_files_are_named_and_cost_no_other_result(photo_run, photos, command, tmp_path):
    odd = shutil.copy(photos / "red" / "0.png", tmp_path / "b\x1b[31m\n=.png")
    (tmp_path / "a.png").write_bytes(odd.read_bytes()[:90])
    outcome = command("predict", photo_run.folder, tmp_path / "gone.png", tmp_path, "--json")
    assert outcome.code == 2 and [each["file"] for each in outcome.json] == [str(odd)]
    assert "gone.png does not exist" in outcome.err and "a.png" in outcome.err
    outcome = command("predict", photo_run.folder, odd, "--top", "2")
    assert outcome.code == 0 and "\x1b" not in outcome.out
    assert [len(line.split("\t")) for line in outcome.out.splitlines()] == [5]


def test_results_are_written_before_all_files_are_read(photo_run, photos, command, monkeypatch):
    events, load = [], Preprocessing.load
    monkeypatch.setattr(Preprocessing, "load", lambda *arguments: events.append("read") or load(*arguments))
    monkeypatch.setattr(predict, "write_lines", lambda results, *_: [events.append("written") for _ in results])
    command("predict", photo_run.folder, photos)
    assert events.index("written") == 64 and len(events) == 180


def test_refusals(photo_run, photos, command, tmp_path, monkeypatch):
    run = shutil.copytree(photo_run.folder, tmp_path / "run")

    def refusal(*arguments):
        outcome = command(*arguments)
        assert (outcome.code, outcome.out) == (2, "")
        return outcome.err

    assert "precision=fp16" in refusal("predict", run, photos, "precision=fp16")
    assert "model.layers=1" in refusal("export", run, "model.layers=1")
    assert "is not a run" in refusal("predict", photos, photos, "--json")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnx", None)
        assert "ipu-core[export]" in refusal("export", run)
    (run / "model.onnx").write_text("mine")
    assert "--overwrite" in refusal("export", run)
    (run / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors is damaged" in refusal("predict", run, photos)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("mlp_width: 16", "mlp_width: 8"))
    assert "do not fit" in refusal("predict", run, photos, "--checkpoint", "last")


@needs_onnx
def test_a_pipelined_float16_run_exports_without_its_data(photo_run, photos, command, tmp_path):
    run = shutil.copytree(photo_run.folder, tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(photos), str(tmp_path / "gone")))
    before = file_hashes(run)
    # Resizing and then cropping, rather than both at once, moves an odd pixel by one level.
    results = assert_onnxruntime_agrees(command, run, photos, tmp_path, tolerance=1e-3)
    assert {each["class"] for each in results} == set(CLASSES) and file_hashes(run) == before
    assert models.__path__[0].encode() not in (tmp_path / "model.onnx").read_bytes()


@needs_onnx
def test_a_tensorflow_run_is_scored_again_and_used_without_tensorflow(command, tmp_path):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    run = trained(tmp_path / "run", *TINY_DATA, "trainer=tensorflow", "model=resnet", "data.image_size=9", "epochs=3")
    result = command("evaluate", run.folder, "--json").json
    assert (result["val_loss"], result["val_accuracy"]) == (run.summary["val_loss"], run.summary["val_accuracy"])
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tensorflow", "keras", "ipu_core.trainers.tensorflow"):
            patch.setitem(sys.modules, name, None)
        results = assert_onnxruntime_agrees(command, run.folder, synthetic_pictures(tmp_path / "pictures", 9), tmp_path)
    assert accuracy(results) == run.summary["val_accuracy"] > 0.2


@needs_onnx
def test_the_custom_op_exports(command, tmp_path):
    run = trained(tmp_path / "run", *TINY_DATA, "model=leaky_cnn", "data.image_size=12", "epochs=1")
    results = assert_onnxruntime_agrees(command, run.folder, synthetic_pictures(tmp_path / "pictures", 12), tmp_path)
    assert accuracy(results) == run.summary["val_accuracy"] > 0.2


def test_the_first_releases_run(first_release, command, tmp_path):
    pictures = synthetic_pictures(tmp_path / "pictures", 8)
    summary = json.loads((first_release / "summary.json").read_text())
    results = command("predict", first_release, pictures, "--json").json
    loss = -np.mean([np.log(each["probabilities"][str(number % 10)]) for number, each in enumerate(results)])
    assert loss == pytest.approx(summary["val_loss"], abs=2e-3)
    if importlib.util.find_spec("onnxruntime"):
        assert_onnxruntime_agrees(command, first_release, pictures, tmp_path)


class Noisy(nn.Module):
    def __init__(self, channels, image_size, classes):
        super().__init__()
        print("A user's code may print.")
        self.linear = nn.Linear(channels * image_size**2, classes)

    def forward(self, images):
        logits = self.linear(images.flatten(1))
        return logits + torch.rand_like(logits)


def test_a_users_model_needs_trust_and_a_wrong_export_is_not_written(command, tmp_path):
    run = trained(tmp_path / "run", *TINY_DATA, f"model._target_={__name__}.Noisy", "max_steps=1").folder
    pictures = synthetic_pictures(tmp_path / "pictures", 20)
    for arguments in (["evaluate", run], ["predict", run, pictures], ["export", run]):
        outcome = command(*arguments)
        assert outcome.code == 2 and "--trust-code" in outcome.err and "may print" not in outcome.err
    assert len(command("predict", run, pictures, "--json", "--trust-code").json) == 37
    if importlib.util.find_spec("onnxruntime"):
        outcome = command("export", run, "--trust-code")
        assert outcome.code == 2 and "different probabilities" in outcome.err and not (run / "model.onnx").exists()


def test_a_users_task_is_scored_but_has_no_classes(command, tmp_path, monkeypatch):
    (tmp_path / "conf" / "data").mkdir(parents=True)
    (tmp_path / "conf" / "data" / "points.yaml").write_text("_target_: tasks.test_own_code.Points\n")
    monkeypatch.chdir(tmp_path)
    own = ["data=points", "model._target_=tasks.test_own_code.Net", "task._target_=tasks.test_own_code.regression"]
    run = trained(tmp_path / "run", *own, "epochs=1")
    result = command("evaluate", run.folder, "--trust-code", "--json").json
    assert (result["val_error"], result["classes"], result["picture"]) == (run.summary["val_error"], None, None)
    assert "val_error" in command("evaluate", run.folder, "--trust-code").out
    outcome = command("predict", run.folder, tmp_path, "--trust-code")
    assert outcome.code == 2 and "test_own_code.Points" in outcome.err
