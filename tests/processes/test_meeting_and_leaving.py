"""Races as processes on one host meet in a file, and as they exit."""

from pathlib import Path

from launching import as_open_mpi_would

# Torch misses its removal of a store's file when two processes close it at once. Here it always does.
TWICE = """
from torch import distributed as dist
from ipu_core.processes import detect, meeting, torch_group

def never_closed(path, count, make=dist.FileStore, kept=[]):
    kept.append(make(path, count))
    return kept[-1]

dist.FileStore = never_closed
for _ in range(2):
    torch_group._meet(detect())
    dist.barrier()
    assert not meeting.shared_file(detect()).exists()
    dist.barrier()
    dist.destroy_process_group()
"""
# Each of process 0's groups has a thread that will free a tensor only once that process has begun to exit.
LATE_THREADS = """
import signal, time, threads_at_exit, torch
from ipu_core import processes

whole = processes.join("torch")
processes.arrange(2, torch.device("cpu"))
signal.alarm(120)
for group in (processes.across_stages(), whole):
    time.sleep(whole.rank)
    pending = group._start_sum(torch.ones(3), 0)
    while whole.rank and pending() is None:
        pass
del pending
"""


def test_a_meeting_leaves_nothing_that_misleads_the_launchers_next(tmp_path):
    with as_open_mpi_would(2, "-c", TWICE, TMPDIR=tmp_path) as processes:
        processes.expect(0, 0)


def test_an_exit_neither_aborts_nor_hangs_on_a_thread_that_is_late():
    with as_open_mpi_would(2, "-c", LATE_THREADS, cwd=Path(__file__).parent) as processes:
        processes.expect(0, 0)
