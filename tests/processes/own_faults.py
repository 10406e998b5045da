"""A callback that makes things go wrong in the processes that a run starts itself, and that reports on them."""

import json
import os
import signal
import time
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from ipu_core import processes
from ipu_core.interfaces import Callback
from ipu_core.processes.signals import signals

# As Linux writes 127.0.0.1, and the state of a socket that listens.
LOOPBACK, LISTENING = "0100007F", "0A"


class Fault(Callback):
    """`what` happens in process `rank` after step 2, for as long as there is a file `faulty`."""

    def __init__(self, what="nothing", rank=0):
        self.what, self.rank = what, rank

    def on_call_end(self, loop, lines):
        if loop.step != 2:
            return
        rank = processes.current().rank
        seen = {
            "pids": [os.getpid(), os.getppid()],
            "rank": rank,
            "listening": listening_addresses(os.getpid()) + listening_addresses(os.getppid()),
            "folder": HydraConfig.get().runtime.output_dir if HydraConfig.initialized() else None,
        }
        Path(f"seen-{os.getpid()}.json").write_text(json.dumps(seen))
        processes.current().barrier()
        if rank == self.rank and Path("faulty").exists():
            getattr(self, self.what)()

    def nothing(self):
        pass

    def raises(self):
        raise RuntimeError("the callback is broken")

    def killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def waits(self):
        Path("waiting").touch()
        while not signals.received:
            time.sleep(0.02)

    def hangs(self):
        Path("waiting").touch()
        while True:
            time.sleep(0.02)


def listening_addresses(pid):
    own = {os.path.realpath(each).rpartition("[")[2].rstrip("]") for each in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return [row[1].partition(":")[0] for row in rows if row[3] == LISTENING and row[9] in own]
