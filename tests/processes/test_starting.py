"""`processes=N`: a run starts its processes itself."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import own_tasks
import pytest
import torch
from helpers import TINY_DATA, Run
from launching import SECONDS, Processes, assert_same_run
from own_faults import LOOPBACK

import ipu_core
from ipu_core.cli import main
from ipu_core.processes import ProcessFailed, agent, local
from ipu_core.processes.signals import signals

HERE = Path(__file__).parent
TINY = [*TINY_DATA, "data.image_size=8", "model=mlp", "model.width=8", "ipu=replicas4", "optimizer=sgd", "max_steps=4"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where the launches of this test keep their own folders."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])))
    return tmp_path / "tmp"


def python(*arguments):
    return Processes([([sys.executable, *arguments], {})])


def seen():
    return [json.loads(path.read_text()) for path in Path().glob("seen-*.json")]


def assert_nothing_is_left(pids, scratch):
    deadline = time.monotonic() + SECONDS
    assert pids
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            while Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z":  # Init may be slow.
                assert time.monotonic() < deadline, f"Process {pid} was left behind."
                time.sleep(0.05)
    while left := [*scratch.glob("ipu-core-launch-*"), *scratch.glob("torchelastic*")]:  # A starter clears up last.
        assert time.monotonic() < deadline, f"{left} was left behind."
        time.sleep(0.05)


def test_a_sweep_of_jobs_of_two_processes(tmp_path, scratch):
    sweep = ["-m", "seed=0,1", "processes=2", *TINY, "+callbacks.a._target_=own_faults.Fault", "hydra.sweep.dir=sweep"]
    with python("-m", "ipu_core", "train", *sweep) as command:
        (said,) = command.expect(0)
    runs = [Run.at(tmp_path / f"sweep/{number}") for number in (0, 1)]
    assert [(run.summary["status"], run.summary["processes"]) for run in runs] == [("finished", 2)] * 2
    assert "| 2 finished |" in (tmp_path / "sweep/report.md").read_text()
    assert (said.count("Processes     2"), said.count("Finished 4 steps")) == (1, 2)
    assert sorted(each["folder"] for each in seen()) == [str(run.folder) for run in runs for _ in range(2)]
    assert {address for each in seen() for address in each["listening"]} <= {LOOPBACK}  # An older gloo has none.
    assert_nothing_is_left([pid for each in seen() for pid in each["pids"]], scratch)
    assert_same_run(runs[1], Run(tmp_path / "alone", *TINY, "seed=1"))


def test_nothing_outlives_a_starter_that_is_killed(tmp_path, scratch):
    program = "import own_tasks; from ipu_core.processes import local; local.launch(2, own_tasks.hang)"
    with python("-c", program) as starter:
        for rank in (0, 1):
            starter.wait_for(tmp_path / f"pids-{rank}")
        starter.each[0].kill()
        assert_nothing_is_left([pid for path in tmp_path.glob("pids-?") for pid in path.read_text().split()], scratch)


def test_a_second_ctrl_c_ends_processes_that_are_stuck(tmp_path, scratch):
    program = (
        "import own_tasks; from ipu_core.processes import local; local._SECONDS_TO_OBEY = 0; "
        "local.launch(2, own_tasks.hang)"
    )
    with python("-c", program) as starter:
        for rank in (0, 1):
            starter.wait_for(tmp_path / f"pids-{rank}")
        starter.each[0].send_signal(signal.SIGINT)
        time.sleep(2.5)
        assert starter.each[0].poll() is None  # After the first, the run may take its time.
        starter.each[0].send_signal(signal.SIGINT)
        assert "Stopped by SIGINT" in starter.expect(1)[0]
        assert_nothing_is_left([pid for path in tmp_path.glob("pids-?") for pid in path.read_text().split()], scratch)


def test_a_process_that_is_killed_is_named_and_the_others_are_ended():
    with pytest.raises(ProcessFailed, match="Process 1 of 3 was killed by SIGKILL"):
        local.launch(3, own_tasks.die_in_process_1)


def test_early_signals_reach_process_0_in_an_environment_of_its_own(monkeypatch):
    start = local.children.start

    def start_and_signal(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return start(*arguments, **options)

    monkeypatch.setattr(local.children, "start", start_and_signal)
    monkeypatch.setenv("IPU_CORE_ONE_PROCESS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "elsewhere0")
    with signals.noted():
        signal.raise_signal(signal.SIGINT)
        received, environment = local.launch(2, own_tasks.answer_with_two_signals)
    assert received == [signal.SIGINT, signal.SIGTERM]
    assert (environment["WORLD_SIZE"], environment["GLOO_SOCKET_IFNAME"]) == ("2", "lo")
    assert not {"IPU_CORE_ONE_PROCESS", "MASTER_ADDR"} & set(environment)


@pytest.mark.parametrize(("given", "count", "each"), [(None, 2, 6), (6, 2, 3), (3, 4, 1), (64, 4, 4)])
def test_the_processes_share_out_the_threads(given, count, each, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(agent, "cores_each", lambda processes: 16)
    assert agent.threads_each(given, count) == each


def test_another_count_than_a_launchers_is_refused(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert Run(tmp_path / "run", *TINY, "processes=4").code == 2
    assert "processes=4, but mpirun started 2. Use processes=null" in capsys.readouterr().err


def test_python_objects_are_refused():
    with pytest.raises(ipu_core.InputError, match="would not have the model given as a Python object"):
        ipu_core.train("processes=2", "ipu=replicas4", model=torch.nn.Linear(2, 2))


def test_a_sweep_refuses_a_count_before_any_job_starts(tmp_path, capsys):
    assert main(["train", "-m", *TINY, "processes=3,5", "hydra.sweep.dir=sweep"]) == 2
    assert capsys.readouterr().err.count("or 1, 2 or 4 processes.") == 2 and not (tmp_path / "sweep").exists()
