"""Checking, running, stopping and resuming sweeps."""

import json
import os
import shutil
import signal
import sys

import pytest
import torch
import yaml
from helpers import TINY_DATA, Run, signal_at
from sweep_helpers import DATA, OWN, job, own_project, report_rows, same_run, start, statuses, sweep, wait_for

from ipu_core.cli import main
from ipu_core.sweeps import running
from ipu_core.sweeps.results import worst_code
from ipu_core.training.loop import Loop

BASIC = "hydra/launcher=basic"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(own_project(tmp_path))
    monkeypatch.setattr(Loop, "data_arrived", Loop.data_arrived)  # The model replaces it.
    yield tmp_path
    sys.modules.pop("faulty", None)


def test_a_job_that_raises_and_one_that_is_killed_leave_the_others_to_finish(project, capfd):
    folder = project / "sweep"
    settings = [*OWN, "sweep.jobs=2", "hydra.output_subdir=.hydra"]
    assert sweep(folder, *settings, "+model.fault=raises,killed,none", "seed=0,1") == 1
    assert statuses(folder, 6) == ["failed"] * 4 + ["finished"] * 2
    said = capfd.readouterr()
    for number, reason in ((0, "RuntimeError: the model is broken"), (2, "killed by SIGKILL")):
        assert reason in said.err and reason in said.out and reason in (folder / "report.md").read_text()
        assert reason in (folder / f"{number}/train.log").read_text()
    assert "Traceback" in (folder / "0/train.log").read_text()
    assert [(row["model.fault"], row["finished"], row["failed"]) for row in report_rows(folder)] == [
        ("raises", "0", "2"),
        ("killed", "0", "2"),
        ("none", "2", "0"),
    ]
    assert "seed=1" in (folder / "5/.hydra/overrides.yaml").read_text()
    assert same_run(job(folder, 5), Run(project / "alone", *OWN, "seed=1"))


def test_all_impossible_jobs_are_listed_before_any_starts(project, capfd):
    """One does not compose, one breaks a rule, and one needs the data to tell."""
    arguments = [*TINY_DATA, "model=cnn,resnet", "model.layers=8,9", "ipu.micro_batch=2,512"]
    assert sweep(project / "sweep", *arguments) == 2
    said = capfd.readouterr().err
    assert "7 of 8 jobs" in said and "Job 4" not in said and "sweep.skip_impossible=true" in said
    assert all(said.count(each) == 1 for each in ("not a key of the chosen model", "6N + 2", "zero steps"))
    assert not (project / "sweep").exists()


def test_impossible_jobs_can_be_skipped_and_the_others_keep_their_folders(project):
    arguments = [*OWN, BASIC, "ipu.stages=2,1", "sweep.skip_impossible=true"]
    assert sweep(project / "sweep", *arguments) == 0
    assert statuses(project / "sweep", 2) == [None, "finished"]
    assert [row["skipped"] for row in report_rows(project / "sweep")] == ["1", "0"]
    assert main(["resume", "sweep", "--trust-code"]) == 0
    assert sweep(project / "sweep", *arguments) == 2


def test_a_skipped_job_that_does_not_compose_is_named_by_its_overrides(tmp_path, capsys):
    arguments = [*TINY_DATA, BASIC, "max_steps=1", "model=cnn,cnnn", "sweep.skip_impossible=true"]
    assert sweep(tmp_path, *arguments) == 0
    assert "model=cnnn" in (tmp_path / "report.md").read_text().partition("skipped. ")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep.jobs=0"], "whole number"),
        (["sweep.jobs=1,2"], "cannot be swept"),
        (["sweep.jobs=2", BASIC], "hydra/launcher=processes"),
        (["sweep.objective=val_accuracy"], "optuna"),
        (["sweep.objective=test_f1"], "Use sweep.objective=val_f1"),
        (["seed=0,1", "hydra.sweep.subdir=same", BASIC], "same folder"),
        (["hydra.sweep.subdir=."], "the sweep's own"),
        (["epochs=0,-1", "sweep.skip_impossible=true"], "2 of 2 jobs"),
    ],
)
def test_bad_settings_of_a_sweep_are_refused(arguments, message, tmp_path, capsys):
    assert sweep(tmp_path / "sweep", *DATA, *arguments) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "sweep").exists()


def test_a_single_run_refuses_a_sweeps_keys(tmp_path, capsys):
    assert Run(tmp_path / "run", "sweep.jobs=2").code == 2
    assert "Add -m" in capsys.readouterr().err


def test_a_sweep_can_stop_at_its_first_failure(project):
    assert sweep(project / "sweep", *OWN, "+model.fault=raises,none", "sweep.stop_on_failure=true") == 1
    assert statuses(project / "sweep", 2) == ["failed", None]


def test_a_resume_that_stops_at_a_failure_still_counts_the_earlier_ones(project):
    arguments = [*OWN, BASIC, "optimizer=sgd", "optimizer.lr=1e38,0.01", "require.max_val_loss=0"]
    assert sweep(project / "sweep", *arguments) == 1
    assert statuses(project / "sweep", 2) == ["diverged", "finished"]
    assert main(["resume", "sweep", "--trust-code", "sweep.stop_on_failure=true"]) == 1


def test_missed_requirements_exit_3_unless_something_worse_happened(project, capsys):
    assert sweep(project / "sweep", *OWN, BASIC, "require.max_val_loss=0,100") == 3
    assert "is above require.max_val_loss=0" in capsys.readouterr().out
    assert main(["resume", "sweep", "--trust-code"]) == 3
    assert main(["resume", "sweep", "--trust-code", "require.max_val_loss=100"]) == 0
    assert [worst_code(codes) for codes in ([], [0, 3], [3, 2], [3, 2, 1], [3, 143])] == [0, 3, 2, 1, 1]


@pytest.mark.parametrize(
    ("kill", "number", "code", "left"),
    [
        (os.killpg, signal.SIGKILL, -9, "running"),
        (os.kill, signal.SIGKILL, -9, "interrupted"),
        (os.kill, signal.SIGTERM, 143, "interrupted"),
    ],
    ids=["all are killed", "only the sweep is killed", "the sweep is stopped"],
)
def test_a_sweep_killed_part_way_resumes_to_the_unbroken_scores(kill, number, code, left, project, capfd):
    arguments, folder = [*OWN, "precision=fp16_sr", "+model.fault=none,waits,last"], project / "sweep"
    (project / "hold").touch()
    process = start(project, "train", "-m", *arguments, "hydra.sweep.dir=sweep")
    try:
        wait_for(lambda: (project / "waiting").exists() or process.poll() is not None)
        assert main(["resume", "sweep", "--trust-code"]) == 2
        assert "Another process" in capfd.readouterr().err
        kill(process.pid, number)
        assert process.wait(120) == code
        wait_for(lambda: statuses(folder, 2)[1] == left)
    finally:
        (project / "hold").unlink()
        process.kill()
    assert statuses(folder, 3) == ["finished", left, None]
    finished = (folder / "0/summary.json").read_bytes()
    assert main(["resume", "sweep"]) == 2
    assert "--trust-code" in capfd.readouterr().err
    if left == "running":  # Once is enough for the rest, which is the same.
        moved = folder.rename(project / "moved")
        assert main(["resume", "moved", "--trust-code", "sweep.jobs=2"]) == 0
        assert (moved / "0/summary.json").read_bytes() == finished
        assert job(moved, 1).summary["resumes"][0]["step"] == 2
        assert sweep(project / "unbroken", *arguments, BASIC) == 0
        assert all(same_run(job(moved, n), job(project / "unbroken", n)) for n in range(3))


def test_a_signal_ends_a_sweep_under_hydras_own_launcher(tmp_path):
    with signal_at(Loop, "data_arrived", 1):
        assert sweep(tmp_path, *TINY_DATA, BASIC, "seed=0,1") == 143
    assert statuses(tmp_path, 2) == ["interrupted", None]
    assert report_rows(tmp_path)[0]["not started"] == "1"


def test_a_released_sweep_and_a_bad_list_of_jobs(project, capsys):
    assert sweep(project / "sweep", *OWN, BASIC, "seed=0,1") == 0
    listed = project / "sweep/sweep.yaml"
    content = yaml.safe_load(listed.read_text())
    content["jobs"][0]["path"] = "../elsewhere"
    for text, message in ((json.dumps(content), "outside the sweep"), ("jobs: [", "damaged"), ("format: 99", "99")):
        listed.write_text(text)
        assert main(["resume", "sweep"]) == 2
        assert message in capsys.readouterr().err
    listed.unlink()
    shutil.rmtree(project / "sweep/1")
    assert main(["resume", "sweep", "--trust-code"]) == 0
    assert "may have had more jobs" in capsys.readouterr().err
    assert report_rows(project / "sweep")[0]["seeds"] == "0"


@pytest.mark.parametrize(("chosen", "threads"), [("", [4]), ("3", [])])
def test_jobs_share_out_the_threads_and_the_gpus(chosen, threads, monkeypatch):
    given = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    running._take_share(slot=1, slots=3, gpus_each=1)
    assert (given, os.environ["CUDA_VISIBLE_DEVICES"]) == (threads, "7")


@pytest.mark.parametrize(
    ("visible", "dealt"), [("0,1,2,3,4", ["0,1", "2,3"]), ("4,5,6", ["4,5", "6,4"]), ("7", ["7", "7"]), ("", ["", ""])]
)
def test_a_job_of_several_processes_gets_a_gpu_for_each(visible, dealt, monkeypatch):
    for slot, own in enumerate(dealt):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        running._take_share(slot, slots=2, gpus_each=2)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == own


def test_only_the_first_job_prints_its_plan(project, capsys):
    assert sweep(project / "sweep", *OWN, BASIC, "max_steps=1", "seed=0,1") == 0
    said = capsys.readouterr().out
    assert (said.count("Checkpoints   after"), said.count("Finished 1 steps")) == (1, 2)
    assert "Checkpoints   after" in (project / "sweep/1/train.log").read_text()
