"""Starting several processes, on this machine's loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS = 400  # For a busy machine. Nothing here is timed.


class Processes(contextlib.AbstractContextManager):
    """Commands, each with additions to the environment. None outlives the `with`."""

    def __init__(self, commands, cwd=None):
        self._stack = contextlib.ExitStack()
        self._logs = [self._stack.enter_context(tempfile.TemporaryFile("a+")) for _ in commands]  # noqa: SIM115
        # An environment that has its own MPI needs its programs found, as they are once it is activated.
        common = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.each = [
            subprocess.Popen(
                list(map(str, command)),
                env={**common, **{name: str(value) for name, value in added.items()}},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for (command, added), log in zip(commands, self._logs)
        ]

    @property
    def outputs(self):
        return [os.pread(log.fileno(), 1 << 20, 0).decode() for log in self._logs]

    def codes(self):
        return [each.wait(SECONDS) for each in self.each]

    def expect(self, *codes):
        assert self.codes() == list(codes), "\n".join(self.outputs)
        return self.outputs

    def wait_for(self, path):
        deadline = time.monotonic() + SECONDS
        while not path.exists():
            assert time.monotonic() < deadline and all(each.poll() is None for each in self.each), self.outputs
            time.sleep(0.05)

    def __exit__(self, *error):
        for each in (each for each in self.each if each.poll() is None):
            each.terminate()  # So that a launcher can end what it started.
            with contextlib.suppress(subprocess.TimeoutExpired):
                each.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)
            each.wait()
        self._stack.close()


def as_open_mpi_would(size, *arguments, cwd=None, **variables):
    """Python with these arguments. No launcher is there to end the others when one ends, as none is under srun."""
    variables.update(OMPI_COMM_WORLD_SIZE=size, OMPI_COMM_WORLD_LOCAL_SIZE=size)
    command = [sys.executable, *arguments]
    return Processes([(command, {**variables, "OMPI_COMM_WORLD_RANK": rank}) for rank in range(size)], cwd)
