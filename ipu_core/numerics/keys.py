"""The keys and the hash from which stochastic rounding draws its bits.

The 32 random bits of the element with logical row-major index `i` are, modulo 2**32:

    seed = fold(key, site)
    odd = i * 0x9E3779BA + (low32(seed) | 1)
    other = i * 0x6A09E667 + high32(seed)
    bits = (other ^ (odd >> 16)) * odd

That costs one multiplication per element. Multiplying by an odd number is a bijection, so each element's bits
are exactly uniform over seeds. The two counters start independently, so streams are not shifted copies of one
another. A stream repeats after 2**32 elements.
"""

from __future__ import annotations

import ctypes
import operator
from typing import Sequence

ODD_STEP, OTHER_STEP = 0x9E3779BA, 0x6A09E667
_MASK64 = 2**64 - 1


def fold(key: int, *values: int) -> int:
    """Hash integers into a 64-bit key, in order: `fold(k, a, b) == fold(fold(k, a), b)`."""
    key = operator.index(key) & _MASK64
    for value in values:
        # The output function of SplitMix64.
        key = ((key + 1) * 0x9E3779B97F4A7C15 + operator.index(value)) & _MASK64
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK64
        key ^= key >> 31
    return key


class Keys:
    """One 64-bit key for a whole tensor, or one for each slice along its first dimension."""

    __slots__ = ("_array", "_values", "address", "count")
    _array: ctypes.Array[ctypes.c_uint64]
    _values: tuple[int, ...]
    address: int
    count: int

    def __init__(self, values: Sequence[int]) -> None:
        checked = tuple(map(operator.index, values))
        if not checked:
            raise ValueError("Keys needs at least one key. To round to nearest, pass keys=None instead.")
        if min(checked) < 0 or max(checked) > _MASK64:
            raise ValueError(f"Keys must lie in [0, 2**64), as those from fold() do; got {checked}.")
        array = (ctypes.c_uint64 * len(checked))(*checked)
        object.__setattr__(self, "_array", array)
        object.__setattr__(self, "_values", checked)
        object.__setattr__(self, "address", ctypes.addressof(array))
        object.__setattr__(self, "count", len(checked))

    @property
    def values(self) -> tuple[int, ...]:
        return self._values

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Keys are immutable.")

    def __reduce__(self) -> tuple[type[Keys], tuple[tuple[int, ...]]]:
        return Keys, (self._values,)  # a copy needs its own address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keys) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    def __repr__(self) -> str:
        return f"Keys({list(self._values)})"
