"""The README, the tutorial and its notebook, run from their own text at a small size."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import python

pytest.importorskip("onnxruntime", reason="the pages use the extras that `make setup` installs")
# A reader does not run in strict mode, which refuses the formats that only the emulation has.
pytestmark = pytest.mark.lax

ROOT = Path(__file__).parents[2]
README, TUTORIAL, NOTEBOOK = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/tutorial.ipynb"


def run_pages(folder, only):
    """What each page prints. They share a process, and so a test, to import the libraries only once."""
    command = [sys.executable, ROOT / "docs/tools/commands.py", README, TUTORIAL, NOTEBOOK, "--small", "--only", only]
    result = subprocess.run(
        command, cwd=folder, env={**os.environ, "MPLBACKEND": "agg"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    return re.split(r"(?m)^==> .*\n", result.stdout)[1:]


def summaries(folder):
    found = [json.loads(path.read_text()) for path in sorted(folder.rglob("summary.json"))]
    assert found and {each["status"] for each in found} == {"finished"}
    return found


def check_the_story(folder, printed):
    """Only the broken run saturates, and the page goes on to take the advice that `diagnose` gave."""
    runs = summaries(folder)
    (broken,) = [each for each in runs if each.get("saturated_steps")]
    assert (broken["loss_scale"], broken["saturated_steps"]) == (1e8, broken["steps"])
    (advised,) = re.findall(r"command line:\n +precision.loss_scale=(\d+)", printed)
    assert int(advised) in [each.get("loss_scale") for each in runs]
    assert printed.splitlines()[-1] in broken["classes"]


def test_the_sections_that_need_no_network(tmp_path):
    readme, tutorial, notebook = run_pages(tmp_path, "offline")
    assert "$ .venv/bin/python train.py model=vit ipu=pipeline4\n" in readme
    assert summaries(tmp_path / README.name)
    check_the_story(tmp_path / TUTORIAL.name, tutorial)
    check_the_story(tmp_path / NOTEBOOK.name, notebook)
    # A plan is not shrunk, so its figures must be the page's own.
    figures = re.findall(r"^Verdict: .*|utilisation is \d+%", TUTORIAL.read_text(encoding="utf-8"), re.MULTILINE)
    assert figures and [each for each in figures if each not in tutorial] == []


def test_the_notebook_has_the_tutorials_steps_and_no_outputs():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    steps = re.findall(r"^## \d.*", TUTORIAL.read_text(encoding="utf-8"), re.MULTILINE)
    assert [line.strip() for cell in cells for line in cell["source"] if line.startswith("## ")] == steps


@pytest.mark.network
def test_the_sections_that_download_a_model(tmp_path):
    _, printed, _ = run_pages(tmp_path, "hub")
    assert [each["classes"] for each in summaries(tmp_path)] == 3 * [["Persuasion", "Pride and Prejudice"]]
    # The tutorial asks about one sentence twice: through `predict`, and through the exported folder.
    (ours,) = re.findall(r"^0\t(.+?)\t([\d.]+)", printed, re.MULTILINE)
    ((label, score),) = re.findall(r"'label': '(.+)', 'score': ([\d.]+)", printed)
    assert (label, float(score)) == (ours[0], pytest.approx(float(ours[1]), abs=1e-4))


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```sh\nmake something-new\n```", "Nothing runs `make something-new`"),
        ("```bash\nipu-core --version\n```", "a block marked 'bash'"),
        ("```sh\nipu-core --version | head\n```", "A shell would treat this specially"),
        ("1. In a list:\n\n   ```sh\n   ipu-core nonsense\n   ```", "`ipu-core nonsense` exited 2"),
        ("```sh\nipu-core --version\n```\n```text\nipu-core ...\nwelcome\n```", "not printed:\nwelcome\n"),
    ],
)
def test_nothing_on_a_page_goes_unchecked(page, error, tmp_path):
    (tmp_path / "page.md").write_text(page)
    (tmp_path / "work").mkdir()
    result = python(ROOT / "docs/tools/commands.py", tmp_path / "page.md", cwd=tmp_path / "work")
    assert result.returncode == 1
    assert error in result.stderr
