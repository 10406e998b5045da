"""The package as a user installs it, run from an empty folder."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout without its ignored files."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def train_installed(requirement, tmp_path, *overrides):
    environment, empty = tmp_path / "environment", tmp_path / "empty"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    # The dependencies are borrowed. A folder added this way does not bring its editable installs along.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin/python", "-m", "pip", "install", *flags, requirement, cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    empty.mkdir()
    where = run(environment / "bin/python", "-c", "import ipu_core; print(ipu_core.__file__)", cwd=empty)
    assert where.startswith(str(packages))
    run(environment / "bin/ipu-core", "train", *overrides, cwd=empty)
    (summary,) = empty.glob("runs/*/summary.json")
    return json.loads(summary.read_text())


def test_the_wheel_is_whole_and_does_the_main_job(source, tmp_path):
    expected = {
        ("" if folder == "ipu_core" else "ipu_core/") + str(path.relative_to(source))
        for folder in ("ipu_core", "conf", "ops")
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    # This builds the source archive first, and the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    summary = train_installed(wheel, tmp_path, "model=vit", "ipu=pipeline4")
    assert summary["val_accuracy"] >= 0.78
    assert summary["val_samples"] == 1000
    check_the_users_own_code(tmp_path / "environment/bin", tmp_path / "own")


def check_the_users_own_code(commands, folder):
    shutil.copytree(ROOT / "experiments/own_model", folder, ignore=shutil.ignore_patterns("runs", "sweeps"))
    run(commands / "python", "make_text.py", cwd=folder)
    sweep = [
        "-m",
        "experiment=text,text_module",
        "ipu=pipeline2",
        "precision=mixed",
        "epochs=3",
        "hydra.sweep.dir=both",
    ]
    run(commands / "ipu-core", "train", *sweep, cwd=folder)
    task, module = (json.loads((folder / f"both/{job}/summary.json").read_text()) for job in (0, 1))
    assert task["val_accuracy"] > 0.6
    assert module["val_loss"] == pytest.approx(task["val_loss"], abs=0.02)


def test_installing_from_a_git_url(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy", cwd=source)
    summary = train_installed(f"git+{source.as_uri()}", tmp_path, "model=vit", "ipu=pipeline4", "max_steps=2")
    assert (summary["status"], summary["steps"]) == ("finished", 2)
