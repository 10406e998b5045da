"""The emulated IPUs of this process: how they are configured, their seed, and counts of what rounding did."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import threading
from typing import Any, Callable, Collection, Iterator

import numpy as np

from ipu_core.numerics import fold

# The rows and columns of a table of counts. The columns are those of `IpuTally` in ops/numerics.h.
ACTIVATIONS, GRADIENTS, STATE = range(3)
SEEN, SATURATED, FLUSHED, LARGE, NAN = range(5)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `IPUConfig` and `reset_ipu_seed` decide about a program's results."""

    ipus: tuple[int, ...] = ()  # In each device. Empty until some are selected.
    process: int = 0  # Of a run's processes, which have equal shares of the replicas.
    processes: int = 1
    stochastic: bool = False
    stochastic_only_if_identical: bool = False
    stable_replicas: bool = False
    identical_seeds: bool = False
    nan_on_overflow: bool = False
    trap_invalid: bool = False
    trap_division: bool = False
    trap_overflow: bool = False
    half_matmul_partials: bool = False
    half_convolution_partials: bool = False


class System:
    def __init__(self) -> None:
        self.settings = Settings()
        self.is_configured = False
        self.on_change: list[Callable[[], None]] = []
        self.seed = secrets.randbits(64)
        self.calls = 0  # Of programs that draw random bits. With the seed, this is the whole random state.
        self.counting = False
        self.hardware: dict[str, Any] = {}  # The options that only tune hardware, as last given.
        self._counts: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def change(self, **settings: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **settings)
        for listener in self.on_change:
            listener()

    def record(self, function: str, options: dict[str, Any], known: Collection[str]) -> None:
        for name, value in options.items():
            if name not in known:
                raise TypeError(f"{function}() has no argument {name!r}.")
            self.hardware[f"{function}.{name}"] = value

    def next_key(self) -> int:
        with self._lock:
            self.calls += 1
            return fold(self.seed, self.calls - 1)

    @contextlib.contextmanager
    def counting_rounding(self) -> Iterator[None]:
        """Programs compiled inside this add up a table of counts for each iteration of their outermost loop."""
        self._counts, self.counting = {}, True
        try:
            yield
        finally:
            self.counting = False

    def add_counts(self, iteration: np.ndarray, counts: np.ndarray) -> None:
        with self._lock:
            self._counts[int(iteration)] = counts + self._counts.get(int(iteration), 0)

    def take_shares(self, updates: int) -> list[dict[str, float]]:
        """Share the counts since the last time out among so many updates. Empty if nothing was rounded."""
        with self._lock:
            counts, self._counts = self._counts, {}
        if not counts:
            return []
        totals = np.zeros((updates, 3, 5), np.int64)
        iterations = max(counts) + 1
        for iteration, table in counts.items():
            totals[iteration * updates // iterations] += table
        shares = totals / np.maximum(totals[..., SEEN, None], 1)
        return [
            {
                "activations_saturated": each[ACTIVATIONS][SATURATED],
                "gradients_saturated": each[GRADIENTS][SATURATED],
                "gradients_flushed": each[GRADIENTS][FLUSHED],
                "state_saturated": each[STATE][SATURATED],
            }
            for each in shares.tolist()
        ]


def uses_ipu_model() -> bool:
    flags = os.environ.get("TF_POPLAR_FLAGS", "").split()
    return any(flag in ("--use_ipu_model", "--use_ipu_model=true") for flag in flags)


def reserved(ipus: int) -> int:
    """A device has a power of two of IPUs, and so has each replica."""
    return 1 << (ipus - 1).bit_length()


system = System()
