"""Several labels or a number for an image, and the test split."""

import itertools
import json
import re

import numpy as np
import pytest
from helpers import TINY_VIT, Run
from pictures import encoded, load, no_workers_left, own_cache, tree, write  # noqa: F401

from ipu_core.cli import main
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


def listed(root, cells, heading="file,label", name="labels.csv"):
    """A CSV file with a row for each of `cells`, and their images. Returns its path."""
    names = [f"{name[:-4]}_{number:02}.png" for number in range(len(cells))]
    tree(root, *names)
    return write(
        root / name, "\n".join([heading, *map(re.search("[,;]", heading)[0].join, zip(names, cells))]).encode()
    )


def by_row(data, *splits):
    """The targets in the order of the files' names."""
    splits = [getattr(data, name) for name in splits or ("train", "val")]
    return np.concatenate([each.targets() for each in splits])[np.argsort(np.concatenate([x.images for x in splits]))]


@pytest.mark.parametrize(
    ("cells", "heading", "separator"),
    [
        (["cat;dog", "", "eel", "dog ; cat;dog;"], "file,labels", ";"),
        (['"cat,dog"', '""', "eel", '"dog, cat"'], "image,tags", ","),
        (["cat dog", "", "eel", "dog  cat"], "file;label", " "),
    ],
)
def test_a_cell_holds_several_labels_or_none(cells, heading, separator, tmp_path):
    data = load(listed(tmp_path, cells, heading), target_kind="labels", label_separator=separator)
    assert (data.classes, len(data.val)) == (["cat", "dog", "eel"], 1)
    np.testing.assert_equal(by_row(data), [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("cells", "heading", "keys"),
    [
        (["1000", "-2.5", "3e-1", "1.000"], "file,value", {}),
        (["1.000", "-2,5", "0,3", "1,000"], "file;label", {}),
        (['"1,000"', "-2.500", "0.300", "1.000"], "file,age", {"label_column": "age", "decimal": "point"}),
    ],
)
def test_a_cell_holds_a_number(cells, heading, keys, tmp_path):
    data = load(listed(tmp_path, cells, heading), target_kind="number", **keys)
    np.testing.assert_equal(by_row(data), np.float32([1000, -2.5, 0.3, 1]))
    assert data.target_scale()[0] == pytest.approx(data.train.labels.mean())


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["1", "2", "old"], {"target_kind": "number"}, "labels.csv, line 4, column 'label': 'old' is not a number"),
        (["1", "", "2"], {"target_kind": "number"}, "line 3: labels_01.png has no number"),
        (["1", "2", '"1,234"'], {"target_kind": "number"}, "data.decimal"),
        (["7", "7.0", "7"], {"target_kind": "number"}, "only one value"),
        (["1", "2"], {"target_kind": "number", "classes": [1, 2]}, "predicts a number"),
        (["a;b", "a"], {"target_kind": "labels"}, "data.label_separator"),
        (["a,b", "a"], {"target_kind": "labels", "label_separator": ","}, "line 2: .* needs quotes"),
        (["a;b", "a;c"], {"label_separator": ";", "classes": ["a", "b"]}, "line 3, .* 'c' is not among"),
        (["a;b", "a"], {"target_kind": "class", "label_separator": ";"}, "needs task=multilabel"),
        (["a", "b"], {"decimal": "comma"}, "needs task=regression"),
        (["a;b", "a"], {}, "task=multilabel"),
        ([f"{number}.5" for number in range(30)], {}, "task=regression"),
    ],
)
def test_cells_that_do_not_suit_the_task_are_refused(cells, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(listed(tmp_path, cells), **keys)


@pytest.mark.parametrize("keys", [{}, {"target_kind": "labels", "label_separator": "|"}])
def test_several_labels_that_are_taken_for_one_get_a_warning(keys, tmp_path):
    data = load(listed(tmp_path, ["cat;dog", "cat", "cat", "dog"]), **keys)
    assert data.classes == ["cat", "cat;dog", "dog"]
    assert any(re.match("Warning.*'cat;dog'.*task=multilabel.*data.label_separator", note) for note in data.notes)


TWO = ["train/a/1.png", "train/b/1.png", "val/a/1.png"]


def test_only_a_third_split_is_the_test_and_it_changes_nothing_else(tmp_path):
    before = load(tree(tmp_path / "set", *TWO))
    write(tmp_path / "set/test/a/copy.png", (tmp_path / "set" / TWO[0]).read_bytes())
    data = load(tree(tmp_path / "set", "test/b/1.png", shape=(5, 9, 3)))
    assert (before.test, data.test.labels.tolist()) == (None, [0, 1])
    assert (data.record["fingerprint"], data.image_size) == (before.record["fingerprint"], 8)
    assert any("test files that are copies" in note and "copy.png" in note for note in data.notes)
    assert load(tree(tmp_path / "two", *TWO[:2], "test/a/1.png")).test is None
    write(tmp_path / "set/test/a/bad.png", b"")
    with pytest.raises(InputError, match=r"(?s)bad.png.*use_test=false"):
        load(tmp_path / "set")
    assert load(tmp_path / "set", use_test=False).test is None
    with pytest.raises(InputError, match=r"The test images .* not among the training classes: c"):
        load(tree(tmp_path / "set", "test/c/1.png"), skip_unusable=True)


@pytest.mark.parametrize("name", ["test/1.png", "test/unknown/1.png"])
def test_test_images_without_labels_are_not_used(name, tmp_path):
    data = load(tree(tmp_path, *TWO, name))
    assert data.test is None and any("Not used: the test split" in note for note in data.notes)


@pytest.mark.parametrize(("kind", "last"), [("class", [0]), ("labels", [[1, 0]]), ("number", [1])])
def test_the_test_split_of_csv_files(kind, last, tmp_path):
    keys = {"target_kind": kind, "label_separator": ";" if kind == "labels" else None}
    cells, root = ["1,train", "2,train", "2,val", "1,test"], tmp_path / "files"
    found = [load(listed(tmp_path / "column", cells, "file,label,split"), **keys)]
    files = [listed(root, x, name=f"{name}.csv") for name, x in (("train", "1122"), ("val", "2"), ("test", "1"))]
    found += [load(root, **keys), load(files[0], test_csv="test.csv", **keys)]
    assert [each.targets("test").tolist() for each in found] == [last] * 3
    assert "train_" in found[-1].val.images[0]
    assert load(listed(tmp_path / "two", [*cells[:2], cells[3]], "file,label,split"), **keys).test is None
    assert load(listed(tmp_path / "blank", [*cells[:3], ",test"], "file,label,split"), **keys).test is None
    write(files[2], b"file\ntest_00.png")
    assert any("no test score" in note for note in load(root, **keys).notes)
    with pytest.raises(InputError, match="needs columns headed"):
        load(files[0], test_csv="test.csv", **keys)


@pytest.mark.parametrize(
    ("task", "model", "trainer"),
    [
        pytest.param(*case, marks=() if number in (0, 11) else pytest.mark.long)
        for number, case in enumerate(
            itertools.product(
                ("multilabel", "regression"), ("cnn", "resnet", "leaky_cnn", "vit"), ("poptorch", "lightning")
            )
        )
    ],
)
def test_a_csv_file_trains_in_every_trainer_and_evaluates_alike(task, model, trainer, tmp_path, capsys):
    """An image's red and green say what its target is."""
    lines, random = ["file,label,split"], np.random.RandomState(0)
    for number, split in enumerate(["train"] * 64 + ["val"] * 13 + ["test"] * 11):
        red, green = random.randint(2, size=2)
        image = random.randint(60, size=(20, 28, 3)) + np.array([190 * red, 190 * green, 0])
        write(tmp_path / f"{number}.png", encoded(image.astype(np.uint8)))
        label = 500 + 40 * red - 20 * green if task == "regression" else ";".join(["red"] * red + ["green"] * green)
        lines.append(f"{number}.png,{label},{split}")
    table = write(tmp_path / "labels.csv", "\n".join(lines).encode())
    overrides = [*(TINY_VIT if model == "vit" else [f"model={model}"]), f"task={task}", f"trainer={trainer}"]
    overrides += ["data=folder", f'data.root="{table}"', "data.image_size=[20,28]", "data.workers=0", "device=cpu"]
    overrides += ["ipu.micro_batch=8", "ipu.gradient_accumulation=1", "epochs=6", "optimizer=adam", "optimizer.lr=3e-3"]
    run = Run(tmp_path / "run", *overrides, *["data.label_separator=';'"] * (task == "multilabel"))
    score = "test_r2" if task == "regression" else "test_auroc"
    assert run.summary[score] > 0.8 and run.summary["test_samples"] == 11
    capsys.readouterr()
    assert main(["evaluate", str(run.folder), "--split", "test", "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again[score] == again["recorded"][score] == run.summary[score]
