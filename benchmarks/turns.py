"""Contenders that take turns, so that a busy machine slows them alike.

Each has a process of its own, since they would otherwise share an allocator, a thread pool and a peak of memory.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Callable, Sequence

from .workloads import AnyWorkload

Clock = Callable[[], float]


class Runner:
    """A contender that trains only during its turn. With a `checkout`, its `ipu_core` is that folder's."""

    def __init__(
        self,
        name: str,
        workload: AnyWorkload,
        threads: int,
        patience: float,
        clock: Clock = time.perf_counter,
        compile_cache: Path | None = None,
        checkout: Path | None = None,
    ) -> None:
        self.name, self.threads = name, threads
        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self._patience = patience
        self._cache = tempfile.TemporaryDirectory()  # So that torch.compile starts cold, as it first does for a user.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(compile_cache or self._cache.name))
        os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TORCHINDUCTOR_COMPILE_THREADS="1")
        self._process = context.Process(target=_serve, args=(name, workload, clock, checkout, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def warm_up(self, seconds: float) -> None:
        """Sets `first_step_seconds`, which has the imports beyond torch's, the building and any compiling."""
        self.first_step_seconds = self._train(0)
        if self.first_step_seconds < self._patience / 20:
            self._train(seconds)

    def take_turn(self, seconds: float) -> None:
        self.step_seconds.append(self._train(seconds))

    @property
    def peak_megabytes(self) -> float:
        return peak_megabytes(self._process.pid)

    def close(self) -> None:
        self._pipe.close()
        self._process.join(timeout=10)
        self._process.kill()
        self._process.join()
        self._cache.cleanup()

    def _train(self, seconds: float) -> float:
        self._pipe.send(seconds)
        if not self._pipe.poll(self._patience):
            raise TimeoutError(f"no step within {self._patience:.0f} s")
        taken, losses = self._pipe.recv()
        self.losses += losses
        return taken / len(losses)


def _serve(name: str, workload: AnyWorkload, clock: Clock, checkout: Path | None, pipe: Connection) -> None:
    from .contenders import CONTENDERS

    if checkout:
        _import_from(checkout)
    allowed, started, losses = pipe.recv(), clock(), []

    def stepped(loss: float) -> None:
        nonlocal allowed, started, losses
        losses.append(loss)
        taken = clock() - started
        if taken >= allowed:
            pipe.send((taken, losses))
            allowed, started, losses = pipe.recv(), clock(), []

    with contextlib.suppress(EOFError):  # The race is over.
        CONTENDERS[name](workload, stepped)


def _import_from(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import ipu_core

    del sys.path[0]  # All else, and above all the benchmarks, must stay ours.
    if Path(ipu_core.__file__).parent != checkout / "ipu_core":
        raise ImportError(f"ipu_core came from {ipu_core.__file__}, and not from {checkout}.")


def peak_megabytes(pid: int | None) -> float:
    """Linux's high-water mark. Unlike `getrusage`'s, it does not inherit the parent's."""
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) / 1024


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators)]


def with_spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the most."""
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(statistics.median(values), min(values), max(values), n=digits)
