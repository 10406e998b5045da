"""An `IterableDataset`, read by position. Every process reads all of it, and takes its own rows."""

from __future__ import annotations

import copy
import itertools
import os
from typing import Any, Iterator, Sized

from torch import Tensor
from torch.utils._pytree import tree_map
from tqdm import tqdm

from ipu_core.config import InputError
from ipu_core.config.steps import ENDLESS

from .fingerprint import digest, size_of
from .generators import GLOBAL, restore, seed_all, states_of

_AT_ONCE = 64
_MOST_SCORED = 100_000
_BYTES_KEPT = 2**30
_OVERHEAD_BYTES = 1024  # Of a sample's Python objects.
_QUIET_SECONDS = 2


class Stream:
    """A training stream starts again when it runs out, and any other is one pass.

    The first samples are kept, so that looking at them takes nothing from a stream that can be read only once.
    """

    def __init__(self, dataset: Any, name: str, seed: int, looked_at: int) -> None:
        self._dataset, self._name, self._seed = dataset, name, seed
        self._open()
        self._kept, self._start = list(self._window), digest(self._window)
        if name == "training":
            while self._window and len(self._kept) < looked_at:
                self._advance()
                self._kept += self._window
            self._length = ENDLESS if self._kept else 0
        else:
            self._length = self._counted()
        self.fingerprint = digest([self._length, self._start])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        if self._process != os.getpid() or len(self._kept) <= row < self._first:
            self._reopen()
        if row >= len(self._kept):
            self._reach(row)
        sample = self._kept[row] if row < len(self._kept) else self._window[row - self._first]
        # A collate_fn may change its samples.
        return tree_map(lambda each: each.clone() if isinstance(each, Tensor) else copy.copy(each), sample)

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the stream for itself."""
        return {**vars(self), "_samples": None, "_states": None, "_process": None}

    def _open(self) -> None:
        self._process, self._samples, self._first = os.getpid(), self._passes(), 0
        self._window: list[Any] = []
        self._states: list[tuple[Any, Any]] = []
        self._advance()

    def _reopen(self) -> None:
        self._open()
        if digest(self._window) != self._start:
            need = "ipu.async_loading=true" if self._length == ENDLESS else "its size"
            raise InputError(
                f"The {self._name} stream must be opened again, for {need}, but then gives other samples. Have "
                "__iter__ start from the beginning, and create and seed any random generator inside __iter__."
            )

    def _passes(self) -> Iterator[Any]:
        for number in itertools.count():
            seed_all([number, 4, self._seed, *self._name.encode()])
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(number)
            is_empty = True
            for sample in self._dataset:
                is_empty = False
                yield sample
            if is_empty or self._name != "training":
                return

    def _advance(self) -> None:
        """The stream has its own state of the global generators, so that nothing else's draws can move it."""
        restore(self._states)
        self._first, self._window = self._first + len(self._window), list(itertools.islice(self._samples, _AT_ONCE))
        self._states = states_of(GLOBAL)

    def _reach(self, row: int) -> None:
        windows = range((row - self._first) // _AT_ONCE)
        if len(windows) > _AT_ONCE:
            windows = tqdm(windows, f"Finding its place in the {self._name} stream", delay=_QUIET_SECONDS, leave=False)
        for _ in windows:
            self._advance()
        if row >= self._first + len(self._window):
            raise InputError(
                f"The {self._name} stream ran out after {self._first + len(self._window):,} samples, and cannot give "
                f"sample {row:,}. Have __iter__ start from the beginning each time that it is called."
            )

    def _counted(self) -> int:
        """Keeps as many as fit. The rest are read again for each evaluation."""
        most = max(_MOST_SCORED, len(self._dataset) if isinstance(self._dataset, Sized) else 0)
        room = _BYTES_KEPT // (size_of(self._window) // _AT_ONCE + _OVERHEAD_BYTES)
        while self._window:
            self._advance()
            if len(self._kept) < room:
                self._kept += self._window
            if self._first + len(self._window) > most:
                raise InputError(
                    f"The {self._name} stream has not ended after {most:,} samples, which is the limit. Cut it short, "
                    "as with itertools.islice or take(), or if it does end, give it __len__."
                )
        return self._first
