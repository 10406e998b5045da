"""`ipu-core init`, and the projects that it writes."""

import errno
import shutil
import sys
from pathlib import Path

import pytest
from cli.project_helpers import TEMPLATES, gate_of
from helpers import Run

from ipu_core.cli import main
from ipu_core.config import compose


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "spirals"):  # Each project has its own.
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in ("model", "spirals"):
        sys.modules.pop(name, None)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def composed(*overrides):
    with compose.composing(overrides) as config:
        return compose.resolved_values(config)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_gate_passes_the_model_and_stops_one_that_cannot_learn(template, is_broken, tmp_path):
    assert main(["init", ".", "--template", template]) == 0
    if is_broken:
        model = tmp_path / "model.py"
        model.write_text(model.read_text().replace("return self.head(", "return 0 * self.head("))
    run = Run(tmp_path / "run", *gate_of(tmp_path))
    assert (run.code, run.summary["status"]) == (3 if is_broken else 0, "finished")
    assert "model.py" in str(run.summary["code"]["files"])


def test_a_table_can_be_swept(tmp_path):
    main(["init", ".", "--template", "table"])
    assert main(["train", "-m", "model.width=8,16", "max_steps=2", "hydra/launcher=basic", "hydra.sweep.dir=s"]) == 0
    assert [Run.at(tmp_path / "s" / job).summary["steps"] for job in "01"] == [2, 2]


def test_a_project_gets_the_keys_of_a_later_release(tmp_path, monkeypatch):
    later = shutil.copytree(compose.CONF, tmp_path / "later")
    for name in ("config.yaml", "data/folder.yaml"):
        (later / name).write_text((later / name).read_text() + "new_key: 7\n")
    main(["init", "project"])
    monkeypatch.chdir("project")
    monkeypatch.setattr(compose, "CONF", later)
    values = composed()
    assert (values["new_key"], values["data"]["new_key"], values["data"]["root"]) == (7, 7, "data/clothes")


def test_the_command_line_wins_over_the_projects_preset():
    without_project = composed("experiment=vit_pretrain")
    main(["init", "."])
    assert composed("experiment=vit_pretrain") == without_project
    assert composed("model=cnn", "data=fashion_mini", "epochs=6") == composed("~experiment")
    assert composed("debug=smoke")["epochs"] == 1


@pytest.mark.parametrize("held", ["model.py", ".hidden"])
@pytest.mark.parametrize("name", ["taken", "taken/new/.."])
def test_a_folder_that_is_not_empty_is_left_alone(held, name, tmp_path, capsys):
    Path("taken").mkdir()
    Path("taken", held).write_text("mine")
    before = contents(tmp_path)
    assert main(["init", name]) == 2
    assert f"is not empty: it has {held}" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["file", "file/project"])
def test_a_file_in_the_way_is_named(name, capsys):
    Path("file").write_text("mine")
    assert main(["init", name]) == 2
    assert "file is not a writable folder" in capsys.readouterr().err


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch, capsys):
    write = Path.write_bytes

    def write_until_full(path, content):
        if path.name == "requirements.txt":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert main(["init", "project", "--template", "table"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert not contents(tmp_path)


def test_a_missing_extra_is_named_with_its_remedy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert main(["init", "my project", "--template", "table"]) == 0
    shown = capsys.readouterr().out
    assert "It needs ipu-core[tables]. Not installed yet: pyarrow." in shown
    assert "cd 'my project'\n  pip install -r requirements.txt\n  ipu-core train" in shown
    assert Path("my project/requirements.txt").read_text().startswith("ipu-core[tables]")


def test_borrowed_data_keeps_its_credit():
    main(["init", "images"])
    main(["init", "text", "--template", "text"])
    images, text = (Path(name, "data/LICENSE").read_text() for name in ("images", "text"))
    assert images.startswith("clothes/ is a subset of Fashion-MNIST")
    assert "Permission is hereby granted" in images
    assert text.startswith("The source is Jane Austen's")
