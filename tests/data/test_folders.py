import json
import shutil

import numpy as np
import pytest
from helpers import Run
from pictures import encoded, load, no_workers_left, noise, own_cache, pixels, samples, tree, write  # noqa: F401

from ipu_core.config import InputError
from ipu_core.data.images import checking
from ipu_core.data.order import balanced_rows

SPLIT = ["train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "val/dog/3.png"]
UNSPLIT = [f"{name}/{number}.png" for name, count in dict(a=10, b=20, c=2).items() for number in range(count)]


def notes(data):
    return "\n".join(data.notes)


def test_classes_are_matched_by_name_and_counted(tmp_path):
    data = load(tree(tmp_path, *SPLIT))
    assert (data.classes, data.train.labels.tolist(), data.val.labels.tolist()) == (["cat", "dog"], [0, 1, 1], [1])
    np.testing.assert_equal(pixels(data.train), [noise(name).transpose(2, 0, 1) for name in SPLIT[:3]])
    assert "cat (1 / 0), dog (2 / 1)" in notes(data) and "no validation samples of cat" in notes(data)


@pytest.mark.parametrize(
    ("train", "val", "unused"),
    [
        ("Train", "TEST", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
        ("training_set", "val2017", None),
        ("training", "valid", "test"),
        ("set/train", "set/validation", "set/extra"),
    ],
)
def test_splits_as_people_name_them(train, val, unused, tmp_path):
    tree(tmp_path, f"{train}/a/1.png", f"{train}/b/1.png", f"{val}/b/2.png", *[f"{unused}/z/1.png"] * bool(unused))
    data = load(tmp_path)
    assert (len(data.train), samples(data, data.val, tmp_path)) == (2, {f"{val}/b/2.png": "b"})
    assert ("Not used" in notes(data)) == bool(unused)


def test_splits_inside_the_classes_are_kept(tmp_path):
    data = load(tree(tmp_path, *(f"{name}/{split}/1.png" for name in "ab" for split in ("train", "val", "test"))))
    assert samples(data, data.train, tmp_path) == {"a/train/1.png": "a", "b/train/1.png": "b"}
    assert samples(data, data.val, tmp_path) == {"a/val/1.png": "a", "b/val/1.png": "b"}
    assert samples(data, data.test, tmp_path) == {"a/test/1.png": "a", "b/test/1.png": "b"}
    assert "Not used: a/test, b/test" in notes(load(tmp_path, use_test=False))


def test_train_can_be_a_class_but_not_a_split_among_classes(tmp_path):
    tree(tmp_path, "train/1.png", "train/2.png", "bus/1.png", "test_tube/1.png")
    assert load(tmp_path).classes == ["bus", "test_tube", "train"]
    with pytest.raises(InputError, match=r"train looks like a split, but bus, test_tube like a class"):
        load(tree(tmp_path, "train/steam/1.png"))


def test_clutter_is_ignored_and_every_real_image_is_found(tmp_path):
    clutter = [".DS_Store", "._1.png", "Thumbs.db", "1.png~", "1.png.bak", ".ipynb_checkpoints/1.png", "@eaDir/1.png"]
    real = ["train/cat/UPPER.JPG", "train/cat/deep/er/1.jpeg", "train/cat/no_extension", "train/cat/odd.php"]
    root = tree(tmp_path / "set", *SPLIT, *real, "__MACOSX/train/cat/1.png", "train/.git/1.png")
    tree(root / "train/cat", *clutter)
    write(root / "train/cat/LICENSE", b"text")
    (root / "train/nothing").mkdir()
    (root / "train/cat/linked").symlink_to(tree(tmp_path / "elsewhere", "x.png"))
    (root / "train/cat/loop").symlink_to(root / "train")
    (root / "train/cat/self").symlink_to(root / "train/cat")
    data = load(root)
    assert set(samples(data, data.train, root)) == {*SPLIT[:3], *real, "train/cat/linked/x.png"}
    assert data.classes == ["cat", "dog"]
    assert "passed over: 1 (train/cat/LICENSE)" in notes(data) and "without images" in notes(data)


def test_class_names_are_normalised_and_numbers_sort_as_numbers(tmp_path):
    data = load(tree(tmp_path / "a", "train/cafe\u0301/1.png", "train/t\udce9/\udce9.png", "val/caf\xe9 /2.png"))
    assert (data.classes, data.val.labels.tolist(), len(pixels(data.train))) == (["caf\xe9", "t\\udce9"], [0], 2)
    assert load(tree(tmp_path / "b", "10/1.png", "10/2.png", "9/1.png")).classes == ["9", "10"]


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ([*SPLIT, "val/Cat/1.png"], {}, r"not among the training classes: Cat \(is it cat\?\)"),
        ([*SPLIT, "train/Cat/1.png"], {}, "nearly the same: Cat, cat"),
        (SPLIT, dict(classes=["dog", "eel"]), "not among those given: cat"),
        (SPLIT, dict(classes=["dog", "cat", "dog"]), "dog more than once"),
        (SPLIT, dict(val_share=0.5), "has a validation split of its own"),
        (SPLIT, dict(val_samples=2), "val_samples=2 is more than the 1"),
        (SPLIT, dict(eval_resize=4), "less than the 8 pixels"),
        (SPLIT, dict(label_column="kind"), "need a CSV"),
        ([*SPLIT, "valid/dog/1.png"], {}, "could be the val split"),
        ([*SPLIT, "train/loose.png"], {}, "loose.png is in no class folder"),
        ([*SPLIT[:3], "val/1.png"], dict(skip_unusable=True), "holds no labelled images"),
        (["a/1.png", "a/2.png"], {}, "only one class"),
        (["a/1.png", "b/1.png"], {}, "too few images"),
        (["1.png"], {}, "Found no labelled images"),
        ([], {}, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_folder_is_refused(names, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tree(tmp_path / "set", *names), **keys)


def test_a_trained_models_classes_apply_to_other_data(tmp_path):
    classes = ["eel", "dog", "cat"]
    alone = load(tree(tmp_path / "a", "test/cat/1.png"), classes=classes)
    assert (len(alone.train), alone.val.labels.tolist(), alone.image_size) == (0, [2], 8)
    for names, labels in ((["cat/1.png", "dog/1.png"], [2, 1]), ([*SPLIT, "train/unknown/1.png"], [1])):
        data = load(tree(tmp_path / str(len(names)), *names), classes=classes, evaluation_only=True)
        assert (len(data.train), data.val.labels.tolist()) == (0, labels)


def test_the_seeded_split_is_by_class_and_keeps_copies_together(tmp_path):
    tree(tmp_path, *UNSPLIT)
    first, again, other = (load(tmp_path, split_seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.val.labels).tolist() == [2, 4, 1]
    assert sorted([*first.train.images, *first.val.images]) == sorted(str(tmp_path / name) for name in UNSPLIT)
    assert list(first.val.images) == list(again.val.images) != list(other.val.images)
    assert first.record == again.record != other.record
    for name in UNSPLIT:
        shutil.copy(tmp_path / name, tmp_path / f"{name} (copy).png")
    data = load(tmp_path, val_share=0.35)
    assert not {image.tobytes() for image in pixels(data.train)} & {image.tobytes() for image in pixels(data.val)}


def test_a_file_in_both_splits_is_reported(tmp_path):
    shutil.copy(tree(tmp_path, *SPLIT) / SPLIT[1], tmp_path / "val/dog/copy.png")
    (tmp_path / "val/dog/link.png").symlink_to(tmp_path / SPLIT[2])
    data = load(tmp_path)
    assert data.record["val_copies_of_train"] == 2 and "val/dog/copy.png, val/dog/link.png" in notes(data)


def test_every_unusable_file_is_named_and_skipping_is_counted(tmp_path):
    bad = [write(tmp_path / f"train/cat/{number}.heic", b"not read") for number in range(120)]
    with pytest.raises(InputError, match="Unusable samples: 120") as refusal:
        load(tree(tmp_path, *SPLIT))
    with open(refusal.value.problems[-2].rpartition(" ")[2][:-1]) as report:
        assert {line.split()[0] for line in report} == set(map(str, bad))
    data = load(tmp_path, skip_unusable=True)
    assert (len(data.train), data.record["skipped"], len(json.loads(json.dumps(data.record))["skipped_files"])) == (
        3,
        120,
        120,
    )
    assert "Skipped as unusable: 120" in notes(data) and "train/cat/0.heic" in notes(data)


@pytest.mark.parametrize("workers", [0, 1])
def test_damage_that_passes_the_quick_check_is_named_later_or_by_the_full_one(workers, tmp_path):
    content = encoded(noise("x"))
    write(tree(tmp_path, *SPLIT) / "train/cat/inside.png", content[:45] + bytes(40) + content[85:])
    data = load(tmp_path, workers=workers)
    with pytest.raises(InputError, match=r"inside.png cannot be decoded.*full_check"):
        pixels(data.train)
    with pytest.raises(InputError, match=r"inside.png cannot be decoded"):
        load(tmp_path, full_check=True)
    assert len(pixels(load(tmp_path, skip_unusable=True).train)) == 3


def test_only_changed_files_are_checked_again(tmp_path, monkeypatch):
    root, checked, check = tree(tmp_path / "set", *SPLIT), [], checking._check
    monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checking, "_check", lambda path, full: checked.append(path) or check(path, full))
    assert load(root).record == load(root).record == load(root, full_check=True).record
    assert len(checked) == 8
    write(root / SPLIT[0], b"damaged")
    with pytest.raises(InputError, match=SPLIT[0]):
        load(root)
    assert len(checked) == 9
    next((tmp_path / "cache/checks").iterdir()).write_bytes(b"damaged")
    assert len(load(tree(root, *SPLIT)).train) == 3
    monkeypatch.setenv("IPU_CORE_CACHE", str(root / SPLIT[0]))  # It cannot be written to.
    assert len(load(root).train) == 3


def test_workers_check_as_this_process_does(tmp_path, monkeypatch):
    write(tree(tmp_path, *UNSPLIT) / "b/bad.png", b"")
    monkeypatch.setattr(checking, "_FILES_PER_JOB", 2)
    theirs = load(tmp_path, skip_unusable=True, workers=2).record
    monkeypatch.setattr(checking, "read_arrays", lambda path: {})
    assert theirs == load(tmp_path, skip_unusable=True).record


def test_the_fingerprint_follows_the_samples_and_not_the_place(tmp_path):
    def found(**keys):
        return load(root, **keys).record["fingerprint"]

    root = tree(tmp_path / "a", *SPLIT)
    seen = [found()]
    root = tree(tmp_path / "b", *SPLIT)
    assert (found(), found(workers=3)) == (seen[0], seen[0])
    seen += [found(train_samples=2), found(classes=["dog", "cat"])]
    write(root / SPLIT[0], encoded(noise("another")))
    seen.append(found())
    (root / SPLIT[1]).rename(root / "train/cat/2.png")
    assert len({*seen, found()}) == 5


def test_the_default_size_and_the_notes_for_many_classes(tmp_path):
    tree(tmp_path, *(f"c{label}/{number}.png" for label in range(60) for number in range(2 + label % 2)))
    data = load(tree(tmp_path, "c0/wide.png", shape=(8, 9, 3)))
    assert data.image_size == 224 and "60 classes of 1 to 2 training" in notes(data) and len(notes(data)) < 400


def test_subsets_are_balanced_nested_and_seeded():
    labels = np.random.RandomState(0).permutation(np.repeat([0, 1, 2], [50, 3, 40]))
    subsets = [set(balanced_rows(labels, count, seed=0)) for count in range(94)]
    assert all(smaller < larger for smaller, larger in zip(subsets, subsets[1:]))
    assert [np.bincount(labels[list(subsets[count])]).tolist() for count in (6, 23)] == [[2, 2, 2], [10, 3, 10]]
    assert set(balanced_rows(labels, 23, seed=1)) != subsets[23]


def test_a_run_on_a_folder_is_the_same_for_any_workers_and_trainer(tmp_path):
    root = tree(tmp_path / "set", *UNSPLIT, shape=(30, 40, 3))
    common = ["data=folder_vit_pretrain", f'data.root="{root}"', "data.image_size=20", "data.eval_resize=24"]
    common += ["device=cpu", "epochs=2", "ipu.micro_batch=4"]
    first = Run(tmp_path / "first", *common, "data.workers=0")
    second = Run(tmp_path / "second", *common, "data.workers=2", "trainer=lightning")
    assert (first.code, second.code, first.summary["classes"], first.summary["val_samples"]) == (0, 0, list("abc"), 7)
    assert first.column("train_loss") == second.column("train_loss")
