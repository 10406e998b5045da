"""Hydra's submitit launcher and Optuna sweeper, both real."""

import os
import signal
from importlib.util import find_spec

import pytest
import yaml
from sweep_helpers import DATA, OWN, job, own_project, report_rows, start, statuses, sweep, wait_for


@pytest.mark.skipif(not find_spec("submitit"), reason="needs the submitit extra")
def test_a_preempted_job_is_requeued_and_resumes(tmp_path):
    project, folder = own_project(tmp_path), tmp_path / "sweep"
    (project / "hold").touch()
    arguments = [*OWN, "+model.fault=waits", "ipu.stages=2,1", "sweep.skip_impossible=true", "hydra.sweep.dir=sweep"]
    process = start(project, "train", "-m", "hydra/launcher=submitit_local", *arguments)
    try:
        wait_for(lambda: (project / "waiting").exists() or process.poll() is not None)
        os.kill(int((project / "waiting").read_text()), signal.SIGUSR2)
    finally:
        (project / "hold").unlink()
    assert process.wait(300) == 0, (project / "said").read_text()
    assert statuses(folder, 2) == [None, "finished"]
    # From the stop's own checkpoint, and not the periodic one of step 2.
    assert [each["step"] > 2 for each in job(folder, 1).summary["resumes"]] == [True]
    assert job(folder, 1).column("step") == list(range(1, 9))
    assert [row["finished"] for row in report_rows(folder)] == ["0", "1"]


@pytest.mark.skipif(not find_spec("optuna"), reason="needs the optuna extra")
def test_optuna_optimises_the_objective_and_goes_on_past_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(own_project(tmp_path))
    arguments = [
        *OWN,
        "hydra/sweeper=optuna",
        "hydra.sweeper.sampler.seed=1",
        "hydra.sweeper.n_trials=4",
        "optimizer=sgd",
    ]
    assert sweep(tmp_path / "sweep", *arguments, "optimizer.lr=choice(1e38,0.0001,0.05)") == 1
    summaries = [job(tmp_path / "sweep", number).summary for number in range(4)]
    assert {each["status"] for each in summaries} == {"diverged", "finished"}
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert best["best_params"] == {"optimizer.lr": 0.05}
    assert best["best_value"] == min(each["val_loss"] for each in summaries if each["status"] == "finished")
    assert sweep(tmp_path / "other", *DATA, "hydra/sweeper=optuna", "sweep.objective=val_accuracy") == 2
    assert "direction=maximize" in capsys.readouterr().err
