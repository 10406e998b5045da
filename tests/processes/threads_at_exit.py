"""Importing this makes a process fail if the threads that ran its collectives outlive its exit handlers.

Such a thread aborts the process now and then, when it frees a tensor as Python exits.
"""

import atexit
import os
import time

from torch import distributed as dist

from ipu_core import processes

new_group, started = dist.new_group, set()


def threads():
    return set(os.listdir("/proc/self/task"))


def noting_threads(*arguments, **settings):
    before = threads()
    group = new_group(*arguments, **settings)
    started.update(threads() - before)
    return group


@atexit.register  # Before any process joins, so it runs after the group has closed.
def check(process=os.getpid()):  # noqa: B008
    if os.getpid() != process or processes.current().library != "torch":
        return
    deadline = time.monotonic() + 20  # A thread that has ended stays listed for a moment.
    while started & threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    if not started or started & threads():
        os.write(2, f"Of the threads {started}, {started & threads()} are left.\n".encode())
        os._exit(70)


dist.new_group = noting_threads
