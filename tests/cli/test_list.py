"""`ipu-core list`"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY_DATA, Run, python

from ipu_core.cli import main
from ipu_core.config.schema import Sweep
from ipu_core.sweeps.manifest import Job, Manifest

RELEASED = Path(__file__).parents[1] / "fixtures/format1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(capsys, *arguments):
    """Each row's cells that are not empty, by the first."""
    capsys.readouterr()
    assert main(["list", *arguments]) == 0
    rows = [re.split(" {2,}", line) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len({row[0] for row in rows}) == len(rows)
    return {name: cells for name, *cells in rows}


def write_run(name, text=None, **summary):
    Path(name).mkdir(parents=True)
    Path(name, "config.yaml").write_text("seed: 0")
    summary = {"format": 1, "status": "finished", "steps": 5, **summary}
    Path(name, "summary.json").write_text(json.dumps(summary) if text is None else text)


def test_it_shows_the_best_score_and_not_the_last(tmp_path, capsys):
    # The highest loss counts as best, so that the best is not the last.
    settings = ["epochs=3", "monitor=val_loss", "monitor_mode=max", "require.max_val_loss=0.000001"]
    losses = Run(tmp_path / "runs/a", *TINY_DATA, "model=mlp", *settings).column("val_loss")
    assert max(losses) > losses[-1] + 0.001
    assert listed(capsys) == {"runs/a": ["missed require", "27", f"val_loss {max(losses):.4f}"]}
    shutil.rmtree("runs/a/checkpoints")
    assert listed(capsys, "runs/a")["runs/a"][2] == f"val_loss {losses[-1]:.4f} (last)"


def test_a_sweep_shows_all_its_jobs_in_order(capsys):
    jobs = [Job(number, Path(f"s/{number}"), ["epochs=1", f"seed={number}"], {}) for number in (2, 9, 10)]
    jobs[1].problems = ["It cannot run."]
    write_run("s/2", val_accuracy=0.5)
    Manifest(Path("s"), Sweep(1, False, False, "val_loss"), "group", True, jobs).write()
    assert list(listed(capsys).items()) == [
        ("s/2", ["finished", "5", "val_accuracy 0.5000 (last)", "seed=2"]),
        ("s/9", ["skipped", "seed=9: It cannot run."]),
        ("s/10", ["not started", "seed=10"]),
    ]


def test_a_run_whose_process_is_gone_is_not_running(capsys):
    write_run("run", status="running")
    hold = "import pathlib, ipu_core.runs.folder as f; run = f.RunFolder(pathlib.Path('run'), None); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert listed(capsys)["run"][0] == "running"
        holder.kill()
    assert listed(capsys)["run"][0] == "killed"


def test_damage_costs_only_its_own_row(capsys):
    damaged = {"cut": '{"format": 1, "sta', "list": "[]", "foreign": '{"loss": 1}', "deep": "[" * 100_000}
    for name, text in damaged.items():
        write_run(name, text)
    write_run("newer", format=99)
    write_run("pipe")
    os.remove("pipe/summary.json")
    os.mkfifo("pipe/summary.json")
    write_run("odd", val_accuracy="high")
    write_run("foreign/good", val_loss=0.25)
    Path("sweep.yaml").write_text("method: bayes")
    Path("loop").symlink_to(".")
    rows = listed(capsys)
    assert rows.pop("foreign/good") == ["finished", "5", "val_loss 0.2500 (last)"]
    assert rows.pop("odd") == ["finished", "5", "unreadable"]
    assert "Upgrade ipu-core" in rows["newer"][1]
    assert {name: row[0] for name, row in rows.items()} == dict.fromkeys([*damaged, "newer", "pipe"], "unreadable")


def test_users_text_stays_on_its_line(capsys):
    write_run("a\x1b[2J\nb", status="failed", error="one\ntwo\x07" + "x" * 1000)
    ((name, row),) = listed(capsys).items()
    assert name == r"a\x1b[2J b"
    assert row[-1] == r"one two\x07".ljust(97, "x") + "..."


def test_a_linked_runs_folder_is_followed(capsys):
    write_run("scratch/a")
    Path("project").mkdir()
    Path("project/runs").symlink_to("../scratch")
    assert list(listed(capsys, "project")) == ["project/runs/a"]


def test_no_runs_and_no_folder(capsys):
    assert main(["list"]) == 0
    assert "There are no runs in" in capsys.readouterr().out
    assert main(["list", "absent"]) == 2
    assert "absent is no folder" in capsys.readouterr().err


def test_it_reads_released_runs_without_torch(tmp_path):
    result = python("-X", "importtime", "-m", "ipu_core", "list", RELEASED, cwd=tmp_path)
    accuracy = json.loads((RELEASED / "first_release/summary.json").read_text())["val_accuracy"]
    assert re.search(rf"first_release +finished +\d+ +val_accuracy {accuracy:.4f}", result.stdout)
    assert re.search(r"stopped_poptorch +interrupted +4 +val_accuracy", result.stdout)
    assert "omegaconf" in result.stderr
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)
