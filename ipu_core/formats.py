"""Number formats as values, and the one place that chooses a format for each role in a run."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Format:
    """An IEEE-style floating-point format. Its name is also that of its dtype in torch and in TensorFlow."""

    name: str
    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (2 ** (self.exponent_bits - 1) - 1)

    def dtype(self, framework: Any) -> Any:
        """`framework` is the module `torch` or `tensorflow`."""
        return getattr(framework, self.name)


FLOAT32 = Format("float32", 8, 23)
FLOAT16 = Format("float16", 5, 10)
FORMATS = {each.name: each for each in (FLOAT32, FLOAT16)}


def format_for(precision: Any, role: str) -> Format:
    """`precision` is the config's section. The roles are its keys compute, weights, accumulators and momentum."""
    return FORMATS[getattr(precision, role)]
