"""Class names that look the same."""

import unicodedata

import pytest
from helpers import Run, resume
from pictures import load, no_workers_left, own_cache, tree  # noqa: F401

from ipu_core.cli import main
from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.images import targets

SAME = ["red\xa0 fox", "red\xa0fox", "red  fox", "red\tfox", "red\u3000fox", "\ufeffred fox", "red fo\xadx\u200b\ufe0f"]


def class_folders(root, *names):
    return tree(root, *(f"{name}/{number}.png" for name in names for number in range(5)))


def table(root, *names):
    labels = {f"{row}.png": name for row, name in enumerate(names * 5)}
    path = tree(root, *labels) / "labels.csv"
    path.write_text("file,label\n" + "".join(f"{a},{b}\n" for a, b in labels.items()), encoding="utf-8")
    return path


def warnings(data):
    return [note for note in data.notes if note.startswith("Warning")]


@pytest.mark.parametrize("layout", [class_folders, table])
@pytest.mark.parametrize("other", SAME, ids=ascii)
def test_names_that_look_the_same_are_one_class_unless_listed(layout, other, tmp_path):
    root = layout(tmp_path, "red fox", other, "owl")
    for data in (load(root), load(root, classes=["owl", "red fox"])):
        assert data.classes == ["owl", "red fox"]
        assert sorted([*data.train.labels, *data.val.labels]) == [0] * 5 + [1] * 10
        assert ascii(other) in warnings(data)[0]
    apart = load(root, classes=["owl", "red fox", other])
    assert sorted(apart.val.labels) == [0, 1, 2] and not warnings(apart)


def test_a_lone_spelling_stays_and_other_lookalikes_only_warn(tmp_path):
    names = ["\\nu", "red\xa0fox", "u"]
    data = load(class_folders(tmp_path / "a", *names))
    assert data.classes == names and not warnings(data)
    wide = "\uff43at"
    assert unicodedata.normalize("NFKC", wide) == "cat"
    data = load(class_folders(tmp_path / "b", "cat", wide))
    assert data.classes == ["cat", wide] and "look alike, but are separate classes" in warnings(data)[0]


def test_an_invisible_label_is_missing(tmp_path):
    with pytest.raises(InputError, match="has no label"):
        load(table(tmp_path, "cat", "dog", "\u200b"))


@pytest.mark.parametrize("other", ["red\tfox", "red fox\u200b"], ids=ascii)
def test_a_run_that_kept_them_apart_still_resumes_and_evaluates(other, tmp_path, monkeypatch, capsys):
    root = table(tmp_path / "data", "red fox", other, "owl")
    settings = ["data=folder", f'data.root="{root}"', "data.workers=0", "model=resnet", "ipu.micro_batch=4"]
    with monkeypatch.context() as as_released:
        as_released.setattr(targets, "join_spellings", lambda names, _: ({n: printable(n) for n in names}, []))
        run = Run(tmp_path / "run", *settings, "epochs=1")
    assert main(["evaluate", str(run.folder)]) == 0
    assert "(as recorded)" in capsys.readouterr().out
    assert resume(run.folder, "epochs=2").code == 0
    assert len(run.summary["classes"]) == 3
