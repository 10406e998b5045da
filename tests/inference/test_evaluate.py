"""`ipu-core evaluate`."""

import collections
import io
import json
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY_DATA
from inference_helpers import CLASSES, SMALL_VIT, file_hashes, paint, trained
from PIL import Image

from ipu_core.data import fashion_mini
from ipu_core.runs.confusion import class_results, draw_confusion
from ipu_core.trainers import PopTorchTrainer

RELEASED = ("val_loss", "val_accuracy", "val_samples")


def scores(values, names=(*RELEASED, "val_f1", "val_balanced_accuracy", "val_auroc")):
    return {name: values[name] for name in names}


def test_it_gives_the_recorded_scores_and_changes_no_file(photo_run, command):
    before = file_hashes(photo_run.folder)
    outcome = command("evaluate", photo_run.folder, "--json")
    assert (outcome.code, outcome.err) == (0, "")
    result = outcome.json
    assert scores(result) == result["recorded"] == scores(photo_run.summary)
    assert [(each["class"], each["samples"]) for each in result["classes"]] == [(name, 9) for name in CLASSES]
    assert np.mean([each["accuracy"] for each in result["classes"]]) == pytest.approx(result["val_accuracy"])

    text = command("evaluate", photo_run.folder).out
    assert "(as recorded)" in text and all(name in text for name in CLASSES)
    after = file_hashes(photo_run.folder)
    assert sorted(path.name for path in set(after) - set(before)) == ["confusion.png", "confusion_2.png"]
    assert before.items() <= after.items()


def test_other_data_is_all_scored_as_predict_sees_it(photo_run, command, tmp_path):
    other = paint(tmp_path / "other", CLASSES[:0:-1], 11, seed=1)
    predicted = command("predict", photo_run.folder, other, "--json").json
    truth = [os.path.basename(os.path.dirname(each["file"])) for each in predicted]
    loss = -np.mean([np.log(each["probabilities"][name]) for name, each in zip(truth, predicted)])
    (tmp_path / "conf" / "data").mkdir(parents=True)
    (tmp_path / "conf" / "data" / "mine.yaml").write_text(f"defaults: [folder, _self_]\nroot: {other}\n")
    for choice in ([f"data.root={other}", "precision=fp32"], ["data=mine", "precision.compute=float32"]):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            rest = ["precision.weights=float32", "ipu=single", "data.workers=0", "--json", "-o", tmp_path]
            result = command("evaluate", photo_run.folder, *choice, *rest).json
        assert (result["val_samples"], result["recorded"]) == (22, None)
        assert result["val_loss"] == pytest.approx(loss, abs=1e-5)
        cells = {(row["class"], name): count for row in result["classes"] for name, count in row["predicted"].items()}
        assert cells == collections.Counter(zip(truth, (each["class"] for each in predicted)))
        assert result["classes"][0] == {"class": "red", "samples": 0, "accuracy": None, "predicted": {}}


def test_the_runs_own_folder_keeps_its_split_wherever_it_is(photo_run, photos, command, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    for choice in ([f"data.root={moved}"], ["data=folder", f"data.root={photos}", "data.workers=0"]):
        result = command("evaluate", photo_run.folder, *choice, "--json", "-o", tmp_path).json
        assert scores(result) == result["recorded"] == scores(photo_run.summary)
    outcome = command("evaluate", photo_run.folder, "data.split_seed=6", "--json", "-o", tmp_path)
    assert "may hold images that the model trained on" in outcome.err and outcome.json["recorded"] is None


def test_training_images_among_other_data_are_warned_of(photo_run, photos, command, tmp_path):
    run, copy = shutil.copytree(photo_run.folder, tmp_path / "run"), shutil.copytree(photos, tmp_path / "copy")
    shutil.copy(paint(tmp_path / "new", ["red"], 1, seed=9) / "red" / "0.png", copy / "red" / "new.png")
    samples = photo_run.summary["samples"]
    warning = f"trained on {samples['train']} of these {sum(samples.values()) + 1} images"
    assert warning in command("evaluate", run, f"data.root={copy}").err
    assert "trained on" not in command("evaluate", run, f"data.root={tmp_path / 'new'}").err
    for root in (copy, tmp_path / "gone"):
        (run / "config.yaml").write_text((photo_run.folder / "config.yaml").read_text().replace(str(photos), str(root)))
        assert "may include images that the model trained on" in command("evaluate", run, f"data.root={copy}").err


def test_changed_data_is_warned_of_and_unknown_classes_are_refused(photo_run, photos, command, tmp_path):
    run, root = shutil.copytree(photo_run.folder, tmp_path / "run"), tmp_path / "photos"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(photos), str(root)))
    assert "If it has moved, give data.root" in command("evaluate", run).err
    shutil.copytree(photos, root)
    (root / "red" / "3.png").unlink()
    outcome = command("evaluate", run)
    assert outcome.code == 0 and "has changed since the run" in outcome.err and "recorded" not in outcome.out
    paint(root, ["purple"], 2)
    for choice, named in (([], "purple"), (["data=synthetic"], "lacks: 0, 1"), (["data=fashion_mini"], "1-channel")):
        outcome = command("evaluate", run, *choice, "--json")
        assert (outcome.code, outcome.out) == (2, "") and named in outcome.err


def test_stored_data_is_matched_by_name_and_gets_the_runs_preprocessing(command, tmp_path):
    data, root = fashion_mini(0, 1, val_samples=40), tmp_path / "pictures"
    names = [name.replace("/", "_") for name in data.classes]
    rows = ["file,label"]
    root.mkdir()
    for number, (image, label) in enumerate(zip(data.val.images, data.val.labels)):
        Image.fromarray(image[0]).save(root / f"{number}_{names[label]}.png")
        rows.append(f"{number}_{names[label]}.png,{data.classes[label]}")
    (root / "labels.csv").write_text("\n".join(rows))
    settings = [f"data.{each}" for each in ("channels=1", "image_size=12", "eval_resize=14", "mean=0.1", "workers=0")]
    run = trained(
        tmp_path / "run", *SMALL_VIT, "data=folder", f"data.root={root}", *settings, "ipu.micro_batch=4", "epochs=1"
    )
    assert run.summary["classes"] != list(data.classes)
    copy = shutil.copytree(root, tmp_path / "copy")
    from_files = command("evaluate", run.folder, f"data.root={copy}", "data.val_share=1", "--json").json
    stored = command("evaluate", run.folder, "data=fashion_mini", "data.val_samples=40", "data.workers=0", "--json")
    assert stored.json["classes"] == from_files["classes"] and from_files["val_samples"] == 40
    assert stored.json["val_loss"] == pytest.approx(from_files["val_loss"], abs=1e-6)


@pytest.mark.parametrize(
    "override",
    [
        "optimizer.lr=1",
        "epochs=2",
        "model.heads=4",
        "model=cnn",
        "data.mean=0",
        "data.image_size=6",
        "data.flip=true",
        "data.classes=[a,b]",
        "ipu.device_iterations=2",
        "precision.stochastic_rounding=false",
        "logger=wandb",
        "data.rot=x",
    ],
)
def test_overrides_that_cannot_apply_are_refused_by_name(override, photo_run, command):
    outcome = command("evaluate", photo_run.folder, override, "--json")
    assert (outcome.code, outcome.out) == (2, "") and override.partition("=")[0] in outcome.err


def test_checkpoints_of_a_lightning_run(command, tmp_path):
    run = trained(tmp_path / "run", *TINY_DATA, "trainer=lightning", "precision=mixed", "epochs=2")
    first = min((run.folder / "checkpoints").iterdir()).name
    losses = run.column("val_loss")
    for arguments, loss in (([], losses[1]), (["--checkpoint", first], losses[0])):
        result = command("evaluate", run.folder, *arguments, "--json").json
        assert result["val_loss"] == result["recorded"]["val_loss"] == loss
    outcome = command("evaluate", run.folder, "--checkpoint", "step_7")
    assert outcome.code == 2 and first in outcome.err


def test_the_first_releases_run_with_its_thread_count(first_release, command, monkeypatch):
    summary = json.loads((first_release / "summary.json").read_text())
    result = command("evaluate", first_release, "--json").json
    assert result["recorded"] == scores(summary, RELEASED)
    assert scores(result, RELEASED) == pytest.approx(result["recorded"], abs=1e-3)  # Processors round differently.

    (first_release / "summary.json").write_text(json.dumps({**summary, "threads": 2, "val_loss": 1.0}))
    seen, evaluate = [], PopTorchTrainer.evaluate
    monkeypatch.setattr(
        PopTorchTrainer, "evaluate", lambda *given: seen.append(torch.get_num_threads()) or evaluate(*given)
    )
    outcome = command("evaluate", first_release)
    assert (seen, torch.get_num_threads()) == ([2], 1)
    assert "(recorded: 1.000000)" in outcome.out and "not exactly the recorded scores" in outcome.err


def test_a_class_name_cannot_command_the_terminal(first_release, command, tmp_path):
    summary = json.loads((first_release / "summary.json").read_text())
    (first_release / "summary.json").write_text(json.dumps({**summary, "classes": [f"\x1b[{n}m" for n in range(10)]}))
    Image.new("RGB", (8, 8)).save(tmp_path / "black.png")
    for outcome in (command("evaluate", first_release), command("predict", first_release, tmp_path / "black.png")):
        assert "\\x1b[" in outcome.out + outcome.err and "\x1b" not in outcome.out + outcome.err


def test_where_the_picture_may_not_go(first_release, command, tmp_path, monkeypatch):
    picture = tmp_path / "mine.png"
    picture.write_text("mine")
    for arguments, reason in (
        ([picture], "--overwrite"),
        ([first_release / "curves.png", "--overwrite"], "own files"),
        ([first_release / "summary.json", "--overwrite"], "end in .png"),
        ([picture / "below.png"], "not a writable folder"),
    ):
        outcome = command("evaluate", first_release, "--output", *arguments)
        assert outcome.code == 2 and reason in outcome.err
    assert picture.read_text() == "mine"

    before, access = file_hashes(first_release), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != first_release and access(path, mode))  # For root too.
    assert "--output" in command("evaluate", first_release).err
    assert command("evaluate", first_release, "--output", picture, "--overwrite").code == 0
    assert Image.open(picture).format == "PNG" and file_hashes(first_release) == before


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("classes", [["$a_$", "猫", "x" * 200], [str(number) for number in range(1500)]], ids=len)
def test_the_picture_has_true_classes_in_rows(classes):
    labels = np.arange(len(classes))
    picture = draw_confusion(class_results(classes, labels, np.zeros_like(labels)), "$^$")
    pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB")).astype(int)
    left_half = pixels[:, : pixels.shape[1] * 2 // 3]
    rows, columns = (left_half[..., 2] - left_half[..., 0] > 40).nonzero()
    assert np.ptp(rows) > 2.5 * np.ptp(columns)
