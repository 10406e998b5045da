"""How a run that has started its own processes stops, fails and resumes."""

import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import Run, assert_close, resume
from launching import assert_same_run
from test_starting import TINY, assert_nothing_is_left, python, scratch, seen  # noqa: F401

import ipu_core
from ipu_core.cli import main

pytestmark = pytest.mark.long


def faulty(what, rank=0):
    Path("faulty").touch()
    callback = {"_target_": "own_faults.Fault", "what": what, "rank": rank}
    return [*TINY, "processes=2", "checkpoint.every_steps=1", *(f"+callbacks.a.{k}={v}" for k, v in callback.items())]


def assert_all_have_ended():
    assert_nothing_is_left([pid for each in seen() for pid in each["pids"]], Path("tmp"))


def assert_it_resumes(folder, *overrides):
    Path("faulty").unlink()
    run = resume(folder, "--trust-code", *overrides)
    assert (run.code, run.summary["resumes"][0]["step"] > 0) == (0, True)
    assert_same_run(run, Run(Path("alone").absolute(), *TINY))
    return run


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, []), (signal.SIGTERM, ["processes=1"])])
def test_a_signal_stops_it_with_a_checkpoint(number, processes, tmp_path):
    with python("-m", "ipu_core", "train", *faulty("waits"), "hydra.run.dir=run") as command:
        command.wait_for(tmp_path / "waiting")
        os.killpg(command.each[0].pid, number)  # As a terminal does.
        (said,) = command.expect(128 + number)
    assert "Traceback" not in said and said.count("The run ended as interrupted") == 1
    assert_all_have_ended()
    assert assert_it_resumes(tmp_path / "run", *processes).summary["processes"] == (1 if processes else 2)


@pytest.mark.parametrize(("victim", "code"), [("starter", -signal.SIGKILL), ("launcher", 1), ("process 0", 1)])
def test_a_kill_of_any_one_ends_all(victim, code, tmp_path):
    with python("-m", "ipu_core", "train", *faulty("hangs"), "hydra.run.dir=run") as command:
        command.wait_for(tmp_path / "waiting")
        first, launcher = next(each["pids"] for each in seen() if each["rank"] == 0)
        os.kill({"starter": command.each[0].pid, "launcher": launcher, "process 0": first}[victim], signal.SIGKILL)
        (said,) = command.expect(code)
        assert_all_have_ended()
    assert "Traceback" not in said and ("was killed by SIGKILL" in said) == (victim != "starter")
    assert_it_resumes(tmp_path / "run", "processes=null")


@pytest.mark.parametrize(("what", "cause"), [("raises", "the callback is broken"), ("killed", "has died")])
def test_python_gets_the_error_of_process_1(what, cause):
    with pytest.raises(ipu_core.RunError, match=f"Process 1 of 2.*{cause}") as failure:
        ipu_core.train(*faulty(what, rank=1))
    assert (failure.value.exit_code, failure.value.run.summary["status"]) == (1, "failed")
    assert_all_have_ended()


def test_a_refusal_that_needs_the_data_is_shown_once_and_leaves_no_folder(tmp_path, capfd):
    assert Run(tmp_path / "run", *TINY, "processes=2", "ipu.micro_batch=512").code == 2
    assert capfd.readouterr().err.count("zero steps") == 1 and not (tmp_path / "run").exists()


def test_a_missed_requirement_keeps_its_exit_code_under_lightning(tmp_path, capfd):
    run = Run(tmp_path / "run", *TINY, "processes=2", "trainer=lightning", "require.max_val_loss=0")
    assert (run.code, run.summary["processes"], capfd.readouterr().err.count("Requirement not met")) == (3, 2, 1)


def test_the_bits_are_torchruns_and_its_count_may_be_given(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
    ]
    with python(*torchrun, "-m", "ipu_core", "train", *TINY, "processes=2", "hydra.run.dir=theirs") as command:
        command.expect(0)
    handlers, threads = signal.getsignal(signal.SIGINT), torch.get_num_threads()
    ours = ipu_core.train(*TINY, "processes=2")
    assert (signal.getsignal(signal.SIGINT), torch.get_num_threads()) == (handlers, threads)
    assert_close(Run.at(ours.folder).weights, Run.at(tmp_path / "theirs").weights, 0)
    assert ours.evaluate()["val_loss"] == pytest.approx(ours.summary["val_loss"])


def test_a_sweep_that_is_killed_saves_its_job_and_resumes(tmp_path):
    with python("-m", "ipu_core", "train", "-m", *faulty("waits"), "sweep.jobs=2", "hydra.sweep.dir=sweep") as command:
        command.wait_for(tmp_path / "waiting")
        command.each[0].kill()
        assert_all_have_ended()
    assert Run.at(tmp_path / "sweep/0").summary["status"] == "interrupted"
    assert "The run ended as interrupted" in (tmp_path / "sweep/0/output.log").read_text()
    Path("faulty").unlink()
    assert main(["resume", "sweep", "--trust-code"]) == 0
    assert_same_run(Run.at(tmp_path / "sweep/0"), Run(tmp_path / "alone", *TINY))


def test_a_sweep_refuses_spread_stages_in_strict_mode_before_any_job_starts(tmp_path, capsys):
    assert main(["train", "-m", *TINY, "ipu=pipeline2", "ipu.stage_processes=1,2", "hydra.sweep.dir=sweep"]) == 2
    said = capsys.readouterr().err
    assert "1 of 2 jobs cannot run" in said and "ipu.stage_processes=2 cannot work in strict mode" in said
    assert not (tmp_path / "sweep").exists()
