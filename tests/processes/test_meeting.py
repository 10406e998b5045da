"""Processes on one host that meet in a file."""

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


def test_a_meeting_leaves_nothing_that_misleads_the_launchers_next(tmp_path):
    with as_open_mpi_would(2, "-c", TWICE, TMPDIR=tmp_path) as processes:
        processes.expect(0, 0)
