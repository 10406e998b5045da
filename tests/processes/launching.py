"""Starting several processes, on this machine's loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import TINY_DATA, assert_close
from safetensors.torch import load_file

SECONDS = 400  # For a busy machine. Nothing here is timed.
# Batch norm and mixup, for two epochs of six steps. Under SGD, a bias whose true gradient is zero stays put.
CNN = [*TINY_DATA, "ipu.replicas=2", "ipu.micro_batch=24", "epochs=2", "mixup_alpha=0.4", "optimizer=sgd"]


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


def commands(*each):
    """Python's arguments for running these, each from `command`, one after another."""
    return [Path(__file__).with_name("commands.py"), *each]


def command(*arguments, code=0, fault=(None, None, "")):
    return json.dumps({"arguments": list(map(str, arguments)), "code": code, "fault": fault})


def raising(name):
    return f"import signal; signal.raise_signal(signal.{name})"


def assert_same_run(run, reference, tolerance=1e-5):
    assert_close(run.weights, reference.weights, tolerance)
    for name in ("step", "train_loss", "train_accuracy", "val_loss", "val_accuracy", "loss_scale"):
        assert_close(run.column(name), reference.column(name), tolerance)
    assert run.summary["val_samples"] == reference.summary["val_samples"] == 37
    assert saved_shapes(run) == saved_shapes(reference)


def saved_shapes(run):
    state = load_file(run.folder / "checkpoints" / run.summary["last_checkpoint"] / "state.safetensors")
    return {name: value.shape for name, value in state.items()}
