"""Reading a launcher's environment, and what is refused before any process waits for another."""

import os
import subprocess
import sys

import pytest

from ipu_core.processes import Launch, LaunchError, detect, meeting

SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_JOB_ID=77 SLURM_STEP_ID=0"
SHELL = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=77 SLURM_PTY_PORT=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"


@pytest.fixture
def launched(monkeypatch):
    def with_variables(text):
        for each in text.split():
            monkeypatch.setenv(*each.split("="))
        return detect()

    return with_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Launch()),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Launch()),  # A batch script itself.
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", Launch()),
        ("WORLD_SIZE=2 MASTER_ADDR=localhost", Launch()),
        ("RANK=senior PMI_SIZE=many", Launch()),
        (f"{SRUN} RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1", Launch()),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", Launch("mpirun", 1, 2, False)),
        (f"{SRUN} SLURM_PTY_PORT=1", Launch("srun", 1, 4, False)),  # A shell is always task 0.
        (f"{SRUN} PMI_RANK=0 PMI_SIZE=8 PMI_JOBID=77.0", Launch("srun", 1, 4, False)),  # An earlier step's.
        (f"{SHELL} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", Launch("mpirun", 1, 2, True)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7 PMI_RANK=0 PMI_SIZE=2 PMI_JOBID=7.0", Launch()),
        ("PMI_ID=1 PMI_PORT=host:1 PMI_SIZE=2 MPI_LOCALNRANKS=2", Launch("mpirun", 1, 2, True)),
        ("PMI_ID=1 PMIX_RANK=0", Launch()),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2", Launch("mpirun", 1, 2, True)),
        (f"{SRUN} IPU_CORE_ONE_PROCESS=1", Launch()),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", Launch("srun", 1, 4, True)),
        (f"{SRUN} SLURM_STEP_NUM_NODES=2 PMI_RANK=1 PMI_SIZE=4 WORLD_SIZE=4", Launch("srun", 1, 4, False)),
        (f"{SRUN} RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=2", Launch("torchrun", 5, 8, False)),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", Launch("mpirun", 0, 2, True)),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=3 HOROVOD_LOCAL_SIZE=3", Launch("horovodrun", 2, 3, True)),
        (f"{OPEN_MPI} POPDIST_NUM_TOTAL_REPLICAS=8 POPDIST_NUM_LOCAL_REPLICAS=4", Launch("poprun", 1, 2, False, 8)),
    ],
)
def test_the_launcher_is_read_from_the_environment(variables, expected, launched):
    assert launched(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE must be a whole number"),
        ("WORLD_SIZE=2 RANK=2", "not below"),
        (SHELL, "ambiguous: this may be the first of 4 tasks"),
        # In a container, that may be any process. The id is fixed, since all of pytest's workers must agree on it.
        pytest.param(f"{SHELL} SLURM_TASK_PID={os.getpid()}", "ambiguous", id="own-pid"),
        (f"{SRUN} PMI_RANK=0 PMI_SIZE=2", "ambiguous: PMI_RANK and PMI_SIZE make this process 0 of 2"),
        ("PMI_ID=0 PMI_PORT=host:1 MPI_LOCALNRANKS=2", "set PMI_SIZE"),
        ("PMIX_RANK=1", "does not say how many"),
        ("PMI_RANK=1", "does not say how many"),
        ("POPDIST_NUM_TOTAL_REPLICAS=4 POPDIST_NUM_LOCAL_REPLICAS=2", "do not fit 1 processes"),
    ],
)
def test_a_launch_that_is_ambiguous_or_contradicts_itself_is_refused(variables, message, launched):
    with pytest.raises(LaunchError, match=message):
        launched(variables)


@pytest.mark.parametrize(("nodes", "first"), [("a-1,b", "a-1"), ("n[07-09,12],m1", "n07"), ("r[2,4]n[1-3]", "r2n1")])
def test_under_srun_the_processes_meet_on_the_first_node(nodes, first, launched):
    host, port = meeting.first_host(launched(f"{SRUN} SLURM_STEP_NODELIST={nodes}"))
    assert host == first and port != meeting.first_host(launched("SLURM_STEP_ID=1"))[1]


# As Slurm starts a task: in a session of its own, with its id in the environment, and under --pty with a terminal.
START_TASK = """
import fcntl, os, sys, termios
if sys.argv[1] == "pty":
    ends = os.openpty()
    fcntl.ioctl(ends[1], termios.TIOCSCTTY)
    for end in ends:
        os.set_inheritable(end, True)
os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, "SLURM_TASK_PID": str(os.getpid())})
"""
REPORT = "from ipu_core.processes import detect; print(*detect()[:3])"
WRAPPED = '"$PYTHON" -c "$REPORT"; true'


@pytest.mark.parametrize("pmi", ["", "PMI_RANK=0 PMI_SIZE=4 PMI_JOBID=77.0"], ids=["plain", "pmi2"])
@pytest.mark.parametrize(
    ("terminal", "task", "expected"),
    [
        ("pty", ["bash", "--norc", "-i", "-c", WRAPPED], "None 0 1"),
        ("none", [sys.executable, "-c", REPORT], "srun 0 4"),
        ("none", ["bash", "-c", WRAPPED], "srun 0 4"),
        ("pty", [sys.executable, "-c", REPORT], "srun 0 4"),
        ("none", ["bash", "./slurm_script"], "None 0 1"),
        ("pty", ["bash", "-c", WRAPPED], "ambiguous"),
    ],
    ids=["typed in the shell", "srun from it", "srun of a script", "srun --pty", "sbatch", "srun --pty of a script"],
)
def test_task_0_is_told_from_an_interactive_shell(terminal, task, expected, pmi, tmp_path):
    (tmp_path / "slurm_script").write_text(WRAPPED)
    variables = dict(each.split("=") for each in f"{SHELL} {pmi}".split())
    result = subprocess.run(
        [sys.executable, "-c", START_TASK, terminal, *task],
        env={**os.environ, **variables, "PYTHON": sys.executable, "REPORT": REPORT},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=120,
    )
    assert expected in result.stdout + result.stderr
