"""Digests of a user's samples, by which a resume notices that the data has changed."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from .generators import held_by, seed_all, undisturbed

_FEWEST_READ, _MOST_READ = 16, 256
_BYTES_READ = 2**22


def digest(value: Any) -> str:
    made = hashlib.sha256()
    for each in _contents(value):
        made.update(each)
    return made.hexdigest()[:16]


def size_of(value: Any) -> int:
    return sum(map(len, _contents(value)))


def spread_digest(dataset: Any, index: Callable[[int], Any], length: int, sample_bytes: int) -> str:
    """Of evenly spread rows. Each is read twice, to leave out the parts that no seed makes the same."""
    count = min(length, _MOST_READ, max(_FEWEST_READ, _BYTES_READ // max(1, sample_bytes)))
    rows, held = np.linspace(0, length - 1, count).round().astype(int).tolist(), held_by(dataset)

    def read(row: int, retries: int = 2) -> dict[str, str]:
        seed_all([row, 0], held)
        try:
            sample = dataset[index(row)]
        except Exception:  # A passing fault must not be recorded. The run reports a lasting one, if it gets there.
            return read(row, retries - 1) if retries else {}
        parts = enumerate(sample if isinstance(sample, (tuple, list)) else [sample])
        return {str(name): digest(part) for name, part in (sample.items() if isinstance(sample, Mapping) else parts)}

    with undisturbed(held):
        pairs = [(read(row), read(row)) for row in rows]
    unsteady = {name for first, second in pairs for name, _ in first.items() ^ second.items()}
    return digest([length, [{name: first[name] for name in first.keys() - unsteady} for first, _ in pairs]])


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        yield from _contents([(name, value[name]) for name in sorted(value, key=str)])
    elif isinstance(value, (tuple, list)):
        yield f"[{len(value)}".encode()
        for each in value:
            yield from _contents(each)
    elif isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield flat.view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield f"{array.dtype}{list(array.shape)}".encode()
        yield from _contents(array.ravel().tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif dataclasses.is_dataclass(value):
        yield from _contents([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:  # Another object's repr may hold its address.
        yield ascii(value if isinstance(value, (str, bytes, int, float)) else type(value).__name__).encode() + b","
