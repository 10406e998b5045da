"""Real Horovod and real MPI, which `make test-horovod` installs."""

import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import STAND_IN, Run, assert_close
from launching import CNN, Processes, as_open_mpi_would, assert_same_run, command, commands, raising
from safetensors.torch import load_file

pytest.importorskip("horovod.torch")

MPIRUN = ["mpirun", "-iface", "lo", "-np", 2, sys.executable]
HOROVODRUN = ["horovodrun", "--network-interface", "lo", "-np", 2, "-H", "localhost:2", sys.executable]
TRAIN = ["-m", "ipu_core", "train", *CNN]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("alone"), *CNN)


def launch(arguments, folder, **variables):
    with Processes([(arguments, variables)], folder) as processes:
        return processes.codes()[0], processes.outputs[0]


@pytest.mark.parametrize(
    ("launcher", "distributed", "library"),
    [(MPIRUN, "auto", "torch"), (MPIRUN, "horovod", "horovod"), (HOROVODRUN, "horovod", "horovod")],
    ids=["mpirun", "mpirun with Horovod", "horovodrun"],
)
def test_two_processes_give_the_run_of_one(launcher, distributed, library, alone, tmp_path):
    code, output = launch([*launcher, *TRAIN, f"distributed={distributed}"], tmp_path)
    assert code == 0, output
    (folder,) = (tmp_path / "runs").iterdir()
    assert Run.at(folder).summary["distributed"] == library
    assert_same_run(Run.at(folder), alone)


def test_a_run_goes_on_after_a_signal_an_error_and_a_kill(alone, tmp_path):
    start = ["train", *CNN, "distributed=horovod", "checkpoint.every_steps=4", "hydra.run.dir=run"]
    signalled = command(*start, code=128 + signal.SIGTERM, fault=(1, 2, raising("SIGTERM")))
    failing = command("resume", "run", fault=(1, 5, "raise KeyError('only here')"))
    code, output = launch([*MPIRUN, *commands(signalled, failing)], tmp_path)
    run = Run.at(tmp_path / "run")
    assert (code, run.summary["error"]) == (1, "Process 1 of 2: KeyError: 'only here'"), output

    code, output = launch([*MPIRUN, *commands(command("resume", "run", fault=(0, 8, raising("SIGKILL"))))], tmp_path)
    assert code != 0 and run.summary["status"] == "running", output
    code, output = launch([*MPIRUN, "-m", "ipu_core", "resume", "run"], tmp_path)
    assert code == 0, output
    assert_same_run(run, alone)


def test_processes_with_different_settings_are_refused(tmp_path):
    first, second = ([sys.executable, *TRAIN, f"seed={seed}"] for seed in (0, 1))
    code, output = launch(["mpirun", "-iface", "lo", "-np", 1, *first, ":", "-np", 1, *second], tmp_path)
    assert (code, output.count("seed is 0 in process 0 and 1 in process 1")) == (2, 1), output
    assert not list(tmp_path.glob("runs/*"))


def test_a_script_gets_the_real_horovod(tmp_path):
    """The script's checks of the collectives hold our stand-in to the real one, since both must pass them."""
    script = ["-m", "ipu_core", "run", Path(__file__).with_name("script.py"), tmp_path]
    with as_open_mpi_would(1, *script, POPDIST_NUM_TOTAL_REPLICAS=4) as processes:
        processes.expect(0)
    code, output = launch([*MPIRUN, *script], tmp_path, POPDIST_NUM_TOTAL_REPLICAS=4)
    assert code == 0, output
    assert_close(load_file(tmp_path / "1.of.2"), load_file(tmp_path / "0.of.1"))


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_on_the_sdk_popdist_gives_the_options_and_horovod_the_metrics(trainer, alone, tmp_path):
    """The portable modules stand in for the SDK's. That shows which code is chosen, and nothing about hardware."""
    (tmp_path / "sdk/popdist").mkdir(parents=True)
    (tmp_path / "sdk/poptorch.py").write_text(STAND_IN.format(available=True))
    (tmp_path / "sdk/popdist/__init__.py").write_text("def init(): print('popdist.init')")
    (tmp_path / "sdk/popdist/poptorch.py").write_text(
        "from ipu_core.portable.popdist.poptorch import Options; print('popdist.poptorch')"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path / "sdk"), os.environ.get("PYTHONPATH")]))
    arguments = [*MPIRUN, *TRAIN, f"trainer={trainer}", "device=ipu", "hydra.run.dir=run"]
    code, output = launch(arguments, tmp_path, PYTHONPATH=path, POPDIST_NUM_TOTAL_REPLICAS=2)
    assert (code, output.count("popdist.init"), output.count("popdist.poptorch")) == (0, 2, 2), output
    run = Run.at(tmp_path / "run")
    assert (run.summary["emulated"], run.summary["distributed"]) == (False, "horovod")
    assert_close(run.weights, alone.weights)
    assert_close(run.column("val_loss"), alone.column("val_loss"))
