"""What this processor can do: a core's peak float32 rate, and whether it has bfloat16 dot products."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Callable

_STEPS = 1 << 20  # A few milliseconds.
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


class NoPeak(Exception):
    """The loop could not be built."""


class Peak:
    """The loop in peak.cpp."""

    def __init__(self) -> None:
        compiler, source = shlex.split(os.environ.get("CXX", "")) or ["c++"], Path(__file__).with_suffix(".cpp")
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/peak.so"
            command = [*compiler, "-std=c++17", "-O2", "-march=native", "-fPIC", "-shared", str(source), "-o", built]
            try:
                subprocess.run(command, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise NoPeak(f"{compiler[0]} could not build {source.name}") from error
            library = ctypes.CDLL(built)
        self.vector_bits: int = library.vector_bits()
        self._multiply_add = library.multiply_add
        self._multiply_add.argtypes = ctypes.c_int, ctypes.c_float, ctypes.c_float
        self._multiply_add.restype = ctypes.c_double

    def flops_per_second(self, seconds: float, clock: Callable[[], float]) -> float:
        self._multiply_add(_STEPS, 1, 1)  # A core takes a moment to power its wide units.
        started, done = clock(), 0.0
        while clock() - started < seconds:
            done += self._multiply_add(_STEPS, 1, 1)
        return 2 * done / (clock() - started)


def has_bfloat16_dot_products() -> bool:
    return not _BFLOAT16_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
