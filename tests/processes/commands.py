"""Several `ipu-core` commands in one launch, which saves starting it for each.

An argument is a command as JSON: its `arguments`, the `code` that it must give in process 0, and perhaps a `fault`,
which is a process, a step, and a statement for it to run as that step begins. The last goes through `main`.
"""

import json
import sys
from unittest import mock

import threads_at_exit  # noqa: F401

from ipu_core import processes
from ipu_core.cli.main import main, run_command
from ipu_core.training.loop import Loop

data_arrived = Loop.data_arrived


def faulty(rank, step, statement):
    def arrived(loop):
        data_arrived(loop)
        if (processes.current().rank, loop.step + 1) == (rank, step):
            exec(statement)

    return mock.patch.object(Loop, "data_arrived", arrived)


*earlier, last = map(json.loads, sys.argv[1:])
for command in earlier:
    name, *arguments = command["arguments"]
    with faulty(*command["fault"]):
        code = run_command(name, arguments)
    assert code == command["code"] or not processes.is_first(), (command, code)
    processes.current().barrier()
with faulty(*last["fault"]):
    sys.exit(main(last["arguments"]))
