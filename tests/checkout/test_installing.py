"""The package as a user installs it, run from an empty folder."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from cli.project_helpers import TEMPLATES, gate_of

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


def build_wheel(source, tmp_path):
    # This builds the source archive first, and the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    return wheel


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy", cwd=source)
    return f"git+{source.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=source).strip()}"


def install(requirement, tmp_path):
    """Returns the installed command."""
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
    return environment / "bin/ipu-core"


def train(command, folder, *overrides):
    run(command, "train", *overrides, cwd=folder)
    (summary,) = folder.glob("runs/*/summary.json")
    return json.loads(summary.read_text())


def check_project(command, folder, template, origin):
    run(command, "init", folder, "--template", template, cwd=folder.parent)
    assert (folder / "requirements.txt").read_text().endswith(f" @ {origin}\n")
    assert (folder / ".gitignore").is_file()
    assert not list(folder.rglob("__pycache__"))
    summary = train(command, folder, *gate_of(folder))
    promised = re.search(r"accuracy of about ([\d.]+),", (folder / "README.md").read_text())
    assert summary["val_accuracy"] == pytest.approx(float(promised[1]), abs=0.05)


def test_the_wheel_is_whole_and_does_the_main_job(source, tmp_path):
    expected = {
        ("" if folder == "ipu_core" else "ipu_core/") + str(path.relative_to(source))
        for folder in ("ipu_core", "conf", "ops")
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    wheel = build_wheel(source, tmp_path)
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    summary = train(install(wheel, tmp_path), tmp_path / "empty", "model=vit", "ipu=pipeline4")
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
    url = git_url(source)
    command = install(url, tmp_path)
    summary = train(command, tmp_path / "empty", "model=vit", "ipu=pipeline4", "max_steps=2")
    assert (summary["status"], summary["steps"]) == ("finished", 2)
    check_project(command, tmp_path / "project", "images", url)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_each_template_passes_its_gate(kind, source, tmp_path):
    origin = build_wheel(source, tmp_path).as_uri() if kind == "wheel" else git_url(source)
    command = install(origin, tmp_path)
    for template in TEMPLATES:
        check_project(command, tmp_path / template, template, origin)


@pytest.mark.long
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_commands_in_a_projects_readme(template, tmp_path):
    command = (sys.executable, "-m", "ipu_core")
    run(*command, "init", ".", "--template", template, cwd=tmp_path)
    for line in re.findall(r"^ipu-core (.*)", (tmp_path / "README.md").read_text(), re.MULTILINE):
        words = [min(tmp_path.glob("runs/*")) if each == "RUN" else each for each in shlex.split(line, comments=True)]
        shown = run(*command, *words, cwd=tmp_path)
    assert shown.count(" finished ") == 6  # The last command lists two runs, and a sweep of four.
