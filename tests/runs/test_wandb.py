"""`logger=wandb`, with the real client: offline, or against a server of our own."""

import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from helpers import TINY_DATA, Run
from wandb_helpers import Server, read_offline

from ipu_core.cli import main
from ipu_core.config.logger_keys import Logger
from ipu_core.runs import tracker
from ipu_core.runs.destinations import Source

pytest.importorskip("wandb.proto")

OFFLINE = [*TINY_DATA, "logger=wandb", "logger.mode=offline", "logger.project=tests", "epochs=2"]


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every address that the client knows is this one, and it finds no key or setting of the user's."""
    made = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(f"WANDB_{name}", made.url)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MARK_OF_THIS_TEST", str(tmp_path))
    yield made
    try:
        wait_until(lambda: not processes(tmp_path))
    finally:
        made.answering.set()
        made.shutdown()
        made.server_close()


def processes(mark):
    """The W&B processes that this test started: their names, by id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if f"MARK_OF_THIS_TEST={mark}\0".encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_bytes()
        except OSError:
            continue
    return {number: command for number, command in found.items() if b"wandb" in command}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lines(first, last):
    return [{"step": step, "train_loss": 1 / step} for step in range(first, last + 1)]


def start(folder, mode="online", earlier=None, history=(), config=None):
    logger = Logger("auto", mode, "tests", None, None, [], False, None)
    made = tracker.Tracker("wandb", Source(logger, config or {"seed": 0}, folder), earlier)
    made.log(history)
    return made


def finish(made):
    tracker.finish([made], {"status": "finished", "exit_code": 0})


def connected(made):
    wait_until(lambda: made.log([]) or made.record["url"] or made.record["failure"])
    assert made.record["failure"] is None
    return made


def assert_copy_of(run, exit_code):
    summary = run.summary
    copy = read_offline(run.folder, summary["wandb"]["id"])
    assert copy.history == [{**line, "_step": line["step"]} for line in run.metrics]
    config = {name: value for name, value in copy.config.items() if name != "resumed_from"}
    assert config == yaml.safe_load((run.folder / "config.yaml").read_text())
    assert all(copy.summary[name] == summary[name] for name in ("status", "steps", "val_accuracy", "train_loss"))
    assert (copy.exit_code, summary["wandb"]["failure"]) == (exit_code, None)
    return copy


def test_an_offline_run_has_everything_and_a_resumed_one_is_tied_to_it(tmp_path, server):
    run = Run(tmp_path / "run", *OFFLINE, "logger.tags=[a,b]", "max_steps=12", "require.max_val_loss=0")
    first = assert_copy_of(run, exit_code=3)
    assert (first.about.project, first.about.display_name, list(first.about.tags)) == ("tests", "run", ["a", "b"])
    assert main(["resume", str(run.folder), "max_steps=null", "require.max_val_loss=null"]) == 0
    second = assert_copy_of(run, exit_code=0)
    assert (len(first.history), len(second.history)) == (12, 18)
    assert second.config["resumed_from"] == [first.about.run_id] != [second.about.run_id]
    assert second.about.run_group == first.about.run_group != "" and not server.ids


def test_each_job_of_a_sweep_is_a_run_with_its_own_status(tmp_path):
    arguments = [
        "-m",
        *OFFLINE,
        "max_steps=4",
        "optimizer=sgd",
        "optimizer.lr=1e30,0.01",
        f"hydra.sweep.dir={tmp_path}",
    ]
    assert main(["train", *arguments]) == 1
    summaries = [json.loads((tmp_path / job / "summary.json").read_text()) for job in "01"]
    copies = [read_offline(tmp_path / job, each["wandb"]["id"]) for job, each in zip("01", summaries)]
    assert [(each.summary["status"], each.exit_code) for each in copies] == [("diverged", 1), ("finished", 0)]
    assert [each.config["optimizer"]["lr"] for each in copies] == [1e30, 0.01]
    assert copies[0].about.run_group == copies[1].about.run_group != ""


def test_it_combines_with_the_other_trackers(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard.compat")
    pytest.importorskip("mlflow.entities")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    run = Run(tmp_path / "run", *TINY_DATA, "logger=[wandb,tensorboard,mlflow]", "logger.mode=offline", "max_steps=2")
    assert_copy_of(run, exit_code=0)
    assert run.summary["tensorboard"]["failure"] is None and "nowhere://" in run.summary["mlflow"]["failure"]


def test_a_missing_package_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert Run(tmp_path / "run", *OFFLINE).code == 2
    assert "ipu-core[wandb]" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_an_online_run_is_continued_with_each_step_once(tmp_path, server):
    first = start(tmp_path, history=lines(1, 5))
    tracker.finish([first], {"status": "interrupted", "exit_code": 143}, unscored=lines(6, 6))
    second = start(tmp_path, earlier=first.record, history=lines(1, 3))  # From an earlier checkpoint.
    second.log([*lines(4, 5), {"step": 6, "val_f1": 0.5}, *lines(7, 8)])
    finish(second)
    assert second.record == first.record and second.record["url"].endswith(first.record["id"])
    assert [line["_step"] for line in server.history] == list(range(1, 9)) and server.history[5]["val_f1"] == 0.5
    assert (server.ids, server.exit_codes) == ({first.record["id"]}, [143, 0])
    changed = start(tmp_path, earlier=second.record, config={"seed": 1})
    finish(changed)
    assert changed.record["earlier_ids"] == [first.record["id"]] and len(server.ids) == 2


FAULTS = {
    "no key": "key",
    "silent from the start": "had not finished",
    "silent later": "had not finished",
    "refuses": "403",
    # Which of these the client raises depends on whether it next writes to its service or waits for it.
    "service killed": "Connection (lost|reset)|Broken pipe|MailboxClosed|HandleAbandoned",
    "no room": "too large",
}


@pytest.mark.parametrize("fault, reason", FAULTS.items())
def test_a_failure_is_warned_of_once(fault, reason, tmp_path, server, monkeypatch, caplog):
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    if fault == "silent from the start":
        server.answering.clear()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]) if fault == "no room" else limits)
        made = start(tmp_path, "offline" if fault == "no room" else "online")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if fault in ("silent later", "service killed"):
        connected(made)
        server.answering.clear()
    if fault == "refuses":
        server.stream_status = 403
    if fault == "service killed":
        (service,) = [number for number, command in processes(tmp_path).items() if b"wandb-core" in command]
        os.kill(service, signal.SIGKILL)
    if fault.startswith("silent"):
        monkeypatch.setattr(tracker, "_FINISH_SECONDS", 2)
    made.log(lines(1, 3000))  # More than a pipe holds.
    finish(made)
    made.log(lines(3001, 3002))
    (warning,) = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert made.record["failure"] in warning
    assert re.search(reason, warning)


def test_the_shells_wish_to_stay_offline_is_kept(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    made = start(tmp_path, history=lines(1, 2))
    finish(made)
    assert len(read_offline(tmp_path, made.record["id"]).history) == 2 and not server.ids


SIGNALLED = """
import os, pathlib, signal, sys, time
from ipu_core.config.logger_keys import Logger
from ipu_core.runs.destinations import Source
from ipu_core.runs.tracker import Tracker, finish

signal.signal(signal.SIGINT, lambda *_: None)
logger = Logger("auto", "online", "tests", None, None, [], False, None)
made = Tracker("wandb", Source(logger, {}, pathlib.Path(sys.argv[1])))
made.log([{"step": 1}])
while not (made.record["url"] or made.record["failure"]):
    made.log([])
    time.sleep(0.05)
os.killpg(0, int(sys.argv[2]))
made.log([{"step": 2}])
finish([made], {"status": "interrupted", "exit_code": 130})
"""


@pytest.mark.parametrize("number, steps", [(signal.SIGINT, [1, 2]), (signal.SIGKILL, [1])])
def test_a_signal_to_the_process_group_leaves_the_true_status(number, steps, tmp_path, server):
    command = [sys.executable, "-c", SIGNALLED, str(tmp_path), str(int(number))]
    done = subprocess.run(command, start_new_session=True, capture_output=True, timeout=120)
    wait_until(lambda: not processes(tmp_path))
    assert (done.stdout, done.stderr) == (b"", b"")
    assert ([line["_step"] for line in server.history], server.exit_codes) == (steps, [128 + number])


def test_the_jobs_of_a_sweep_share_a_group(tmp_path):
    arguments = [*OFFLINE, "max_steps=1", "seed=0,1", "hydra/launcher=basic", f"hydra.sweep.dir={tmp_path}/study"]
    assert main(["train", "-m", *arguments]) == 0
    jobs = [Run.at(tmp_path / f"study/{number}") for number in range(2)]
    first, second = (read_offline(job.folder, job.summary["wandb"]["id"]).about for job in jobs)
    assert first.run_group == second.run_group and first.run_group.startswith("study-")
    assert first.run_id != second.run_id
