"""Starting a helper process: a fresh Python interpreter that calls one of our functions.

multiprocessing cannot do this job. Its fork is unsafe beside TensorFlow's threads, and its other start methods run the
user's main script again.
"""

from __future__ import annotations

import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any, Callable

# A scheduler signals every process of a job, but the parent decides when its helpers stop. The signals are blocked
# and not ignored, so that a process forked from the helper can unblock them and lose none.
_PROGRAM = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
sys.path[:] = sys.argv[1:]
from multiprocessing.connection import Connection
from {module} import {function}
{function}({argument})
"""


def start(function: Callable[..., None], argument: str = "", **options: Any) -> subprocess.Popen[bytes]:
    """Call a module's function in a new process, with our `sys.path`. `argument` is Python source."""
    program = _PROGRAM.format(module=function.__module__, function=function.__name__, argument=argument)
    return subprocess.Popen([sys.executable, "-c", program, *sys.path], **options)


def start_connected(serve: Callable[[Connection], None], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """Call `serve` in a new process with one end of a connection. Returns the process and the other end."""
    ours, theirs = Pipe()
    with theirs:
        return start(serve, f"Connection({theirs.fileno()})", pass_fds=[theirs.fileno()], **options), ours
