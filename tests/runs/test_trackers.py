"""`logger=tensorboard` and `logger=mlflow`, read back with the libraries' own readers."""

import json
import logging
import math
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_DATA, Run, config_of, python, resume, signal_at

import ipu_core
from ipu_core.cli import main
from ipu_core.runs import tracker
from ipu_core.runs.destinations import Source
from ipu_core.training.loop import Loop

BOTH = "logger=[tensorboard,mlflow]"
TINY = [*TINY_DATA, "epochs=2"]  # 9 steps in each.
FINISHED = {"status": "finished", "exit_code": 0}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all tests, since it takes seconds to make."""
    return tmp_path_factory.mktemp("store") / "mlflow.db"


@pytest.fixture
def libraries(database, monkeypatch, tmp_path):
    pytest.importorskip("tensorboard.compat")
    pytest.importorskip("mlflow.entities")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


def client():
    import mlflow

    return mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


def in_mlflow(record):
    """The run, and its (step, value) pairs by name."""
    assert record["failure"] is None
    run = client().get_run(record["run_id"])
    histories = {name: client().get_metric_history(record["run_id"], name) for name in run.data.metrics}
    return run, {name: [(each.step, each.value) for each in history] for name, history in histories.items()}


def board(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()


def scalars(events):
    return {name: [(each.step, each.value) for each in events.Scalars(name)] for name in events.Tags()["scalars"]}


def texts(events, tag):
    return [each.tensor_proto.string_val[0].decode() for each in events.Tensors(tag)]


def assert_copies(run, status, mlflow_status, repeated=False):
    """A step that was repeated took another time, and MLflow keeps the first."""
    expected = {}
    for line in run.metrics:
        for name in set(line) - {"step"}:
            expected.setdefault(name, []).append((line["step"], math.nan if line[name] is None else line[name]))
    events, (copy, histories) = board(run.folder), in_mlflow(run.summary["mlflow"])
    assert set(scalars(events)) == set(histories) == set(expected)
    for name, pairs in expected.items():
        np.testing.assert_allclose(scalars(events)[name], pairs, rtol=1e-6)
        columns = 1 if repeated and name in ("samples_per_second", "step_seconds", "data_wait_share") else 2
        np.testing.assert_array_equal(np.array(histories[name])[:, :columns], np.array(pairs)[:, :columns])
    assert texts(events, "status") == [copy.data.tags["status"]] == [run.summary["status"]] == [status]
    assert (copy.info.status, copy.data.tags["exit_code"]) == (mlflow_status, str(run.summary["exit_code"]))
    return events, copy


def hparams(events):
    from tensorboard.plugins.hparams import api_pb2, metadata

    content = events.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    end = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
    return start.hparams, api_pb2.Status.Name(end.status)


def start(name, folder, earlier=None, **source):
    return tracker.Tracker(name, Source(config_of(BOTH).logger, {"seed": 0}, folder, **source), earlier)


def test_each_job_of_a_sweep_has_its_config_and_status(libraries, tmp_path):
    arguments = [*TINY, BOTH, "max_steps=4", "optimizer=sgd", "optimizer.lr=1e30,0.01", "hydra/launcher=basic"]
    assert main(["train", "-m", *arguments, f"hydra.sweep.dir={tmp_path}/study"]) == 1
    jobs = [(1e30, "diverged", "FAILED", "STATUS_FAILURE"), (0.01, "finished", "FINISHED", "STATUS_SUCCESS")]
    for number, (rate, status, mlflow_status, board_status) in enumerate(jobs):
        events, copy = assert_copies(Run.at(tmp_path / f"study/{number}"), status, mlflow_status)
        assert (copy.info.run_name, float(copy.data.params["optimizer.lr"])) == (f"study/{number}", rate)
        assert (hparams(events)[0]["optimizer.lr"].number_value, hparams(events)[1]) == (rate, board_status)
        assert json.loads(texts(events, "config")[0])["optimizer"]["lr"] == rate


KILLED = """
import os, sys, time
from ipu_core.cli import main
from ipu_core.training.callbacks.trackers import Trackers

def on_call_end(self, loop, lines):
    while loop.step == 14 and not self._trackers["mlflow"].record["run_id"]:
        self._log([])
        time.sleep(0.05)
    if loop.step == 14:
        os.kill(os.getpid(), 9)

Trackers.on_call_end = on_call_end
main(sys.argv[1:])
"""


def test_steps_repeated_after_a_kill_are_there_once(libraries, tmp_path):
    folder = tmp_path / "run"
    killed = python("-c", KILLED, "train", *TINY, BOTH, f"hydra.run.dir={folder}", cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    query = f"tags.ipu_core_key = '{Run.at(folder).summary['mlflow']['key']}'"
    watching = board(folder)
    run = resume(folder)
    assert run.code == 0 and run.summary["resumes"][0]["step"] == 9
    events, copy = assert_copies(run, "finished", "FINISHED", repeated=True)
    assert len(client().search_runs([copy.info.experiment_id], query)) == 1
    assert scalars(watching.Reload()) == scalars(events)
    assert in_mlflow(run.summary["mlflow"])[1]["step_seconds"][12][1] != run.metrics[12]["step_seconds"]


def test_a_step_that_is_scored_after_a_resume_gets_its_scores(libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "_INTERRUPTED_FINISH_SECONDS", 60)  # For a busy machine.
    with signal_at(Loop, "data_arrived", 9):
        run = Run(tmp_path / "run", *TINY, BOTH)
    _, first = assert_copies(run, "interrupted", "KILLED")
    assert run.summary["last_checkpoint"].endswith("9_unscored") and "SIGTERM" in first.data.tags["error"]
    _, second = assert_copies(resume(run.folder), "finished", "FINISHED")
    assert second.info.run_id == first.info.run_id and "error" not in second.data.tags


def test_loggers_switched_on_at_a_resume_get_every_step_and_a_changed_config_is_a_new_run(libraries, tmp_path):
    run = ipu_core.train(*TINY, "max_steps=3", f"hydra.run.dir={tmp_path}/run").resume(BOTH, "max_steps=5")
    _, first = assert_copies(Run.at(run.folder), "finished", "FINISHED")
    run.resume("max_steps=7")
    _, second = assert_copies(Run.at(run.folder), "finished", "FINISHED")
    assert (first.data.params["max_steps"], second.data.params["max_steps"]) == ("5", "7")
    assert second.data.tags["resumed_from"] == first.info.run_id


class Broken(ipu_core.Callback):
    def on_start(self, loop):
        raise ValueError("no luck")


def test_a_run_that_fails_at_its_start_is_shown_as_failed(libraries, tmp_path):
    run = Run(tmp_path / "run", *TINY, BOTH, f"+callbacks.broken._target_={__name__}.Broken")
    _, copy = assert_copies(run, "failed", "FAILED")
    assert "no luck" in copy.data.tags["error"]


def test_any_name_can_be_logged_and_edited_code_is_a_new_run(libraries, tmp_path):
    values = {"lr-Adam/pg1": 1.0, "acc@1": 2.0, "acc#1": 3.0, "../up": 4.0, "x" * 300: 5.0}
    made = [start(name, tmp_path, {"key": "' or '"}) for name in ("tensorboard", "mlflow")]
    for each in made:
        each.log([{"step": 1, "note": "text", **values}])
    tracker.finish(made, {**FINISHED, "steps": 1, "test_f1": 6.0})
    assert scalars(board(tmp_path)) == {name: [(1, value)] for name, value in {**values, "test_f1": 6.0}.items()}
    run, _ = in_mlflow(made[1].record)
    assert sorted(run.data.metrics.values()) == [1, 2, 3, 4, 5, 6] and run.data.metrics["lr-Adam/pg1"] == 1
    edited = start("mlflow", tmp_path, made[1].record, has_new_code=True)
    tracker.finish([edited], FINISHED)
    assert in_mlflow(edited.record)[0].data.tags["resumed_from"] == run.info.run_id


def test_a_dead_server_and_a_linked_folder_cost_a_warning_each(libraries, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").symlink_to(tmp_path / "elsewhere")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{dead.getsockname()[1]}")
        run = Run(tmp_path / "run", *TINY, BOTH, "max_steps=2")
    log = (run.folder / "train.log").read_text()
    assert (run.code, log.count("gave up on MLflow"), log.count("gave up on TensorBoard")) == (0, 1, 1)
    assert "refused" in run.summary["mlflow"]["failure"] and "secret" not in log + json.dumps(run.summary)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_hanging_server_is_given_up_and_a_saved_address_is_not_used(libraries, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")  # DO_NOT_TRACK still keeps it off.
    monkeypatch.setattr(tracker, "_FINISH_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.create_server(("127.0.0.1", 0)) as theirs:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        made = start("mlflow", tmp_path, {"store": f"http://127.0.0.1:{theirs.getsockname()[1]}"})
        silent.settimeout(60)
        with silent.accept()[0]:
            assert b"MLFLOW_DISABLE_TELEMETRY=true" in Path(f"/proc/{made._relay.pid}/environ").read_bytes()
            made.log([{"step": step, "train_loss": 1.0} for step in range(1, 5000)])  # More than a pipe holds.
            tracker.finish([made], FINISHED)
        theirs.setblocking(False)
        with pytest.raises(BlockingIOError):
            theirs.accept()
    (warning,) = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "gave up on MLflow: it had not finished" in warning


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_a_missing_package_is_refused(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, name, None)
    assert Run(tmp_path / "run", *TINY, f"logger={name}").code == 2
    assert f"ipu-core[{name}]" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["logger=[mlflow,tensorbord]"], "Did you mean logger=tensorboard"),
        (["logger=[mlflow,1]"], "logger=1 is not an option"),
        (["logger=[]"], "is not an option"),
        (["logger=tensorboard", "+logger.name=a"], "is for W&B and MLflow"),
        (["logger.mlflow_experiment=a"], "belongs to logger=mlflow"),
    ],
)
def test_bad_settings_are_refused(overrides, message, tmp_path, capsys):
    assert Run(tmp_path / "run", *overrides).code == 2
    assert message in capsys.readouterr().err
