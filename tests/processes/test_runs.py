"""A run of two processes against the same run in one."""

import importlib.util
import shutil
import signal
import socket
import subprocess
import sys
import uuid

import pytest
from helpers import TINY_VIT, Run, resume, signal_at
from launching import CNN, Processes, as_open_mpi_would, assert_same_run, command, commands, raising

from ipu_core.cli import main
from ipu_core.training.loop import Loop

HALF = ["precision=fp16_sr", "precision.loss_scale=auto", "ipu.replicas=4", "ipu.gradient_accumulation=2"]
VIT = [*CNN, *TINY_VIT, *HALF, "model.layers=1", "model.dropout=0.2", "ipu.micro_batch=4", "ipu.device_iterations=2"]
SETTINGS = {"poptorch": CNN, "lightning": [*VIT, "trainer=lightning"]}
if importlib.util.find_spec("tensorflow"):
    SETTINGS["tensorflow"] = [*CNN, "trainer=tensorflow", "ipu.gradient_accumulation=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def alone(folder):
    return {name: Run(folder / f"{name}_alone", *settings) for name, settings in SETTINGS.items()}


@pytest.fixture(scope="module")
def killed(folder):
    """A run whose second process is signalled, and once it has been resumed, killed. Returns the first's output."""
    start = ["train", *CNN, "checkpoint.every_steps=4", "hydra.run.dir=killed"]
    signalled = command(*start, code=128 + signal.SIGTERM, fault=(1, 2, raising("SIGTERM")))
    resumed = command("resume", "killed", fault=(1, 6, raising("SIGKILL")))
    with as_open_mpi_would(2, *commands(signalled, resumed), cwd=folder) as processes:
        output, others = processes.expect(1, -signal.SIGKILL)
    assert others == ""
    shutil.copytree(folder / "killed", folder / "as_killed")
    return output


@pytest.fixture(scope="module")
def launched(folder, killed):
    """What torchrun printed."""
    with signal_at(Loop, "data_arrived", 2):
        assert Run(folder / "begun_alone", *SETTINGS["lightning"]).summary["steps"] == 4
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    work = commands(
        *(command("train", *settings, f"hydra.run.dir={name}") for name, settings in SETTINGS.items()),
        command("resume", "killed"),
        command("resume", "begun_alone"),
        command("train", *CNN, "optimizer.lr=1e30", "hydra.run.dir=diverged", code=1),
        command("train", *CNN, "max_steps=1", "logger.progress=calls"),
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *place, *work]
    with Processes([(torchrun, {})], folder) as processes:
        return processes.expect(0)[0]


def test_two_processes_give_the_run_of_one(folder, alone, killed, launched):
    """One test, since the fixtures would otherwise be made again by each of pytest's workers."""
    for name, reference in alone.items():
        assert_same_run(Run.at(folder / name), reference)
    assert Run.at(folder / "poptorch").summary["processes"] == 2

    (default,) = (folder / "runs").iterdir()
    assert Run.at(default).column("step") == [1]
    assert launched.count("step 1/1 ") == launched.count(f"Run folder: {default}") == 1
    assert Run.at(folder / "diverged").summary["error"].startswith("The training loss is")

    assert "To go on from step_00000002" in killed and "Process 1 of 2 has died" in killed
    summary = Run.at(folder / "as_killed").summary
    assert (summary["status"], summary["last_checkpoint"]) == ("failed", "step_00000004")
    assert_same_run(Run.at(folder / "killed"), Run.at(folder / "poptorch"), tolerance=0)

    assert_same_run(resume(folder / "as_killed"), alone["poptorch"])
    assert_same_run(Run.at(folder / "begun_alone"), alone["lightning"])


def test_an_error_in_one_process_stops_the_other_and_is_recorded(tmp_path):
    failing = command("train", *CNN, "hydra.run.dir=run", fault=(1, 2, "raise KeyError('only here')"))
    with as_open_mpi_would(2, *commands(failing), cwd=tmp_path) as processes:
        first, second = processes.expect(1, 1)
    summary = Run.at(tmp_path / "run").summary
    assert (summary["status"], summary["error"]) == ("failed", "Process 1 of 2: KeyError: 'only here'")
    assert summary["error"] in first and "Traceback" not in first and "Traceback" in second


@pytest.fixture
def hosts():
    """Two network namespaces, with a cable between them and no other way out."""
    names = [f"ipu-core-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} {each}" for each in (f"addr add 10.0.0.{number}/24 dev cable", "link set cable up")]
        steps.append(f"-n {name} link set lo up")
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        if any(subprocess.run(["ip", *step.split()], capture_output=True).returncode for step in steps):
            pytest.skip("needs the rights to make network namespaces")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_train_together_and_stop_when_the_cable_is_pulled(hosts, tmp_path):
    pull = f"import os; os.system('ip -n {hosts[1]} link set cable down')"
    work = commands(
        command("train", *CNN, "hydra.run.dir=whole"), command("train", *CNN, "hydra.run.dir=cut", fault=(1, 2, pull))
    )
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.0.0.1", "IPU_CORE_SILENCE_SECONDS": 8}
    each = [
        (["ip", "netns", "exec", host, sys.executable, *work], {**common, "RANK": rank})
        for rank, host in enumerate(hosts)
    ]
    with Processes(each, tmp_path) as processes:
        first, second = processes.expect(1, 1)
    assert "Process 1 of 2 has not answered" in first and "Process 0 of 2 has not answered" in second
    assert_same_run(Run.at(tmp_path / "whole"), Run(tmp_path / "alone", *CNN))


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({}, ["train", "ipu.replicas=3"], "Use ipu.replicas=4, or 1 or 3 processes. If each process has work of its"),
        ({}, ["train", "ipu=pod16", "ipu.replicas=64"], "Use ipu.replicas=32 or fewer"),
        ({"POPDIST_NUM_TOTAL_REPLICAS": "4"}, ["train", "ipu.replicas=2"], "poprun started 4 replicas"),
        ({}, ["train", "ipu.replicas=2"], "Give them all MASTER_ADDR"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, ["train", "ipu.replicas=2"], "but no MASTER_ADDR"),
        ({"MASTER_PORT": "http"}, ["train", "ipu.replicas=2"], "MASTER_PORT must be"),
        ({"PMI_RANK": "2"}, ["train"], "not below PMI_SIZE"),
        ({}, ["train", "-m", "seed=0,1"], "A sweep works in one process"),
        ({}, ["evaluate", "run"], "`ipu-core evaluate` works in one process"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(variables, arguments, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in {"PMI_RANK": "0", "PMI_SIZE": "2", **variables}.items():
        monkeypatch.setenv(name, value)
    try:
        code = main(arguments)
    except SystemExit as stop:
        code = stop.code
    assert (code, message in capsys.readouterr().err) == (2, True)
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.skipif(bool(importlib.util.find_spec("horovod")), reason="needs an environment without Horovod")
def test_a_missing_horovod_is_refused(tmp_path, capsys):
    assert Run(tmp_path / "run", *CNN, "distributed=horovod").code == 2
    assert "Horovod, which is not installed" in capsys.readouterr().err
