"""A run records the user's own code, and the commands say when it has changed."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY_DATA, Run, resume

from ipu_core.cli import main
from ipu_core.runs import code

MODEL = """
from torch import nn

def net(channels, image_size, classes):
    from edited_parts.layers import Activation

    return nn.Sequential(nn.Flatten(), nn.Linear(channels * image_size**2, classes), Activation())
"""
LAYERS = "edited_parts/layers.py"
SETTINGS = [*TINY_DATA, "model._target_=edited_model.net", "epochs=1", "schedule=constant"]


def forget():
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]


def edit(activation):
    Path(LAYERS).write_text(f"from torch.nn import {activation} as Activation\n")
    forget()


def git(*arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_model.py").write_text(MODEL)
    Path("edited_parts").mkdir()
    edit("ReLU")
    yield
    forget()


def rows(capsys):
    capsys.readouterr()
    assert main(["report", "--json", "runs"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_command_names_the_changed_file_and_a_report_keeps_the_runs_apart(tmp_path, capsys):
    git("init")
    git("add", ".")
    git("commit", "-m", "Start")
    first, second = (Run(tmp_path / f"runs/{seed}", *SETTINGS, f"seed={seed}") for seed in (0, 1))
    recorded = first.summary["code"]
    assert (recorded["commit"], recorded["dirty"]) == (git("rev-parse", "HEAD"), False)
    assert recorded["files"][LAYERS] == hashlib.sha256(Path(LAYERS).read_bytes()).hexdigest()[:12]
    assert not [name for name in recorded["files"] if name.startswith(("torch/", "ipu_core/", "json/"))]
    assert main(["evaluate", "runs/0", "--trust-code"]) == 0
    assert "code has changed" not in capsys.readouterr().err
    assert [row["settings"] for row in rows(capsys)] == [{}]

    edit("Sigmoid")
    third = Run(tmp_path / "runs/2", *SETTINGS, "seed=2")
    assert third.summary["code"]["dirty"] is True
    found = rows(capsys)
    hashes = [recorded["hash"], third.summary["code"]["hash"]]
    assert [(row["settings"], len(row["runs"])) for row in found] == [
        ({"code": hashes[0]}, 2),
        ({"code": hashes[1]}, 1),
    ]
    assert found[0]["cautions"] == [f"The runs used different versions of {LAYERS}."]

    warning = f"Your code has changed since this run trained: {LAYERS}. It ran at commit {recorded['commit'][:12]}."
    assert main(["evaluate", "runs/0", "--trust-code", "--json"]) == 0
    said = capsys.readouterr()
    assert warning in said.err and json.loads(said.out)["changed_files"] == [LAYERS]
    assert resume(second.folder, "epochs=2", "--trust-code").code == 0
    assert warning in capsys.readouterr().err
    assert rows(capsys)[1]["settings"]["before_resume"] == f"code={hashes[0]} until step 9"
    for checkpoint, is_old in (("step_00000009", True), ("last", False)):
        assert main(["evaluate", "runs/1", "--trust-code", "--checkpoint", checkpoint]) == 0
        assert (warning in capsys.readouterr().err) == is_old

    edit("PReLU")  # It has a weight, which the run lacks.
    for arguments in (["resume", "runs/0", "epochs=2"], ["evaluate", "runs/0"], ["predict", "runs/0", "."]):
        assert main([*arguments, "--trust-code"]) == 2
        assert warning in capsys.readouterr().err


def test_a_run_without_the_record_still_opens_and_reports(tmp_path, capsys):
    old, new = (Run(tmp_path / f"runs/{seed}", *SETTINGS, f"seed={seed}") for seed in (0, 1))
    assert new.summary["code"]["commit"] is None
    (old.folder / "summary.json").write_text(json.dumps({k: v for k, v in old.summary.items() if k != "code"}))
    assert main(["evaluate", "runs/0", "--trust-code"]) == 0
    (row,) = rows(capsys)
    assert "1 of the runs did not record their code" in row["cautions"][0]


def test_the_hash_is_that_of_the_imported_file_and_a_file_not_yet_imported_is_checked(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    __import__("edited_parts.layers")
    recorded = {"files": {LAYERS: code.own_files()[LAYERS][1]}}
    Path(LAYERS).write_text("Activation = None\n")
    assert code.changed_files(recorded) == []
    forget()
    assert code.changed_files(recorded) == [LAYERS]
