"""The statistics of a report: a mean with its spread, and a paired difference with its confidence interval."""

from __future__ import annotations

import functools
import math
import statistics
from typing import NamedTuple, Sequence

CONFIDENCE = 0.95


class Statistic(NamedTuple):
    mean: float
    std: float | None  # Of the sample, so there is none for one run.
    min: float
    max: float
    count: int  # type: ignore[assignment]


class Difference(NamedTuple):
    mean: float
    low: float | None  # One pair gives no interval.
    high: float | None
    pairs: int

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def statistic_of(values: Sequence[float]) -> Statistic:
    # Scaling by a power of two is exact, and keeps the square of a huge perplexity finite.
    scale = 2.0 ** (math.frexp(max(map(abs, values)))[1] - 1)
    scaled = [each / scale for each in values]
    spread = statistics.stdev(scaled) * scale if len(values) > 1 else None
    return Statistic(statistics.fmean(scaled) * scale, spread, min(values), max(values), len(values))


def difference_of(differences: Sequence[float]) -> Difference:
    """Student's t interval, as in a paired t-test."""
    mean, spread, _, _, pairs = statistic_of(differences)
    if spread is None:
        return Difference(mean, None, None, pairs)
    margin = _critical_t(pairs - 1) * spread / math.sqrt(pairs)
    return Difference(mean, mean - margin, mean + margin, pairs)


@functools.lru_cache(maxsize=None)
def _critical_t(degrees: int) -> float:
    """By bisection. SciPy has it, but is too large a dependency for one function."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_within(angle, degrees) < CONFIDENCE else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _t_within(angle: float, degrees: int) -> float:
    """The chance that |t| is below sqrt(degrees) * tan(angle). For whole degrees of freedom it is a finite sum."""
    is_odd, cosine = degrees % 2, math.cos(angle)
    total, term = 0.0, math.sin(angle) * cosine**is_odd
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + total) * 2 / math.pi if is_odd else total
