"""Counts of what rounding did to the values that it saw."""

from __future__ import annotations

import ctypes

import torch

_NAMES = ("seen", "saturated", "flushed", "large", "nan")


class _Counter:
    def __set_name__(self, owner: type, name: str) -> None:
        self._index = _NAMES.index(name)

    def __get__(self, tally: Tally, owner: type | None = None) -> int:
        return tally._settled()[self._index]

    def __set__(self, tally: Tally, count: int) -> None:
        tally._settled()[self._index] = count


class Tally:
    """Counters that every call given this tally adds to.

    - `seen`: all values.
    - `saturated`: the magnitude would have rounded beyond the format's largest, or was infinite.
    - `flushed`: a non-zero value became zero.
    - `large`: the result's magnitude is above an eighth of that (8188 in float16), as automatic loss scaling counts.
    - `nan`: not a number. These count as neither saturated nor large. Under a scale they count as infinities do.
    """

    seen = _Counter()
    saturated = _Counter()
    flushed = _Counter()
    large = _Counter()
    nan = _Counter()

    def __init__(self, seen: int = 0, saturated: int = 0, flushed: int = 0, large: int = 0, nan: int = 0):
        self._counts = (ctypes.c_int64 * len(_NAMES))(seen, saturated, flushed, large, nan)
        self._on_device: dict[torch.device, torch.Tensor] = {}
        self.address = ctypes.addressof(self._counts)

    def reset(self) -> None:
        self._on_device.clear()
        ctypes.memset(self._counts, 0, ctypes.sizeof(self._counts))

    def add_masks(self, saturated: torch.Tensor, flushed: torch.Tensor, large: torch.Tensor, nan: torch.Tensor) -> None:
        """Count boolean masks. The sums stay on their device until read, so that the host need not wait."""
        self._counts[0] += nan.numel()
        sums = torch.stack([saturated.sum(), flushed.sum(), large.sum(), nan.sum()])
        self._on_device[sums.device] = sums + self._on_device.get(sums.device, 0)

    def counters_on(self, device: torch.device, seen: int) -> torch.Tensor:
        """Count `seen` values, and return the other four counters on `device`, for a kernel to add to at once."""
        self._counts[0] += seen
        if device not in self._on_device:
            self._on_device[device] = torch.zeros(len(_NAMES) - 1, dtype=torch.int64, device=device)
        return self._on_device[device]

    def _settled(self) -> ctypes.Array[ctypes.c_int64]:
        while self._on_device:
            for index, count in enumerate(self._on_device.popitem()[1].tolist(), start=1):
                self._counts[index] += count
        return self._counts

    def __reduce__(self) -> tuple[type[Tally], tuple[int, ...]]:
        return Tally, tuple(self._settled())  # a copy needs its own address

    def __repr__(self) -> str:
        return f"Tally({', '.join(f'{name}={getattr(self, name)}' for name in _NAMES)})"
