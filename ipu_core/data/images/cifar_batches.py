"""CIFAR-10's batch files: the binary ones, and the pickles, which are read without running their code."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from ipu_core.config import InputError

from .dataset import Split

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32


def parse_batch(content: bytes, name: str) -> Split:
    try:
        pixels, labels = _binary(content) if name.endswith(".bin") else _pickled(content)
        if len(labels) == 0 or pixels.shape != (len(labels), _PIXELS):
            raise ValueError(f"it has {len(labels):,} labels, and pixels of shape {pixels.shape}")
        if not all(type(label) is int and 0 <= label <= 9 for label in labels):
            raise ValueError("its labels are not all from 0 to 9")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{name} is not a CIFAR-10 batch: {str(error) or type(error).__name__}.") from error
    return Split(pixels.reshape(-1, *_SHAPE), np.array(labels, np.int64))


def _binary(content: bytes) -> tuple[np.ndarray, list[int]]:
    if len(content) % (1 + _PIXELS):
        raise ValueError(f"its {len(content):,} bytes are not whole records of {1 + _PIXELS:,}")
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:], records[:, 0].tolist()


def _pickled(content: bytes) -> tuple[np.ndarray, list[int]]:
    batch = _Unpickler(io.BytesIO(content), encoding="latin1").load()
    fields = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    if not isinstance(fields.get("data"), _Array) or not isinstance(fields.get("labels"), list):
        raise ValueError("it lacks the array `data` or the list `labels`")
    return fields["data"].values, fields["labels"]


class _Uint8:
    def __init__(self, code: str, *flags: object) -> None:
        if code != "u1":
            raise ValueError("its pixels are not bytes")

    def __setstate__(self, state: object) -> None:
        """Bytes have no byte order or fields."""


class _Array:
    """Stands in for NumPy's own unpickling, which can be made to treat a file's bytes as pointers."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 4:  # Protocol 5 passes here what the others pass as the state.
            content, dtype, shape, order = arguments
            self.__setstate__((1, shape, dtype, order == "F", content))

    def __setstate__(self, state: Any) -> None:
        _, shape, _, fortran, content = state
        content = _latin1(content) if isinstance(content, str) else content
        self.values = np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


class _Unpickler(pickle._Unpickler):
    """The one in Python, since a few damaged bytes can make the one in C fill gigabytes with its memo."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray"):
            return _Array
        if (module, name) == ("numpy", "dtype"):
            return _Uint8
        if (module, name) == ("_codecs", "encode"):
            return _latin1
        raise ValueError(f"it asks to run {module!a}.{name!a}, and we run no code from data")
