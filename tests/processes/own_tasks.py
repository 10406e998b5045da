"""Tasks for `local.launch`. They import no framework, so that their processes start in a moment."""

import os
import signal
import time
from pathlib import Path


def _arrive():
    Path(f"pids-{os.environ['RANK']}.part").write_text(f"{os.getpid()} {os.getppid()}")
    os.rename(f"pids-{os.environ['RANK']}.part", f"pids-{os.environ['RANK']}")


def hang(starter):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _arrive()
    time.sleep(3600)


def die_in_process_1(starter):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


def answer_with_two_signals(starter):
    """And with the environment."""
    received = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received.append(number))
    starter.take_signals()
    while os.environ["RANK"] == "0" and len(received) < 2:
        time.sleep(0.02)
    starter.answer((sorted(received), dict(os.environ)))
