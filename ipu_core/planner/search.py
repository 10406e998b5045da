"""Cutting a row of layers into a share for each IPU. Both searches are exact."""

from __future__ import annotations

import math
from typing import Callable

# The cost to an IPU of the layers from a first up to a stop. Infinite where it cannot take them.
Cost = Callable[[int, int, int], float]


def best_split(layers: int, ipus: int, cost: Cost) -> list[int] | None:
    """The split with the least greatest cost, and of several the most even. None if all are infinite."""
    worst, _ = _cheapest(layers, ipus, cost, max)
    if worst == math.inf:
        return None
    return _cheapest(layers, ipus, cost, lambda total, each: total + each**2 if each <= worst else math.inf)[1]


def _cheapest(layers: int, ipus: int, cost: Cost, join: Callable[[float, float], float]) -> tuple[float, list[int]]:
    reached: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # By how many layers the IPUs so far hold.
    for ipu in range(ipus):
        before, reached = reached, {}
        for stop in range(layers if ipu == ipus - 1 else 0, layers + 1):
            ways = [
                (join(total, cost(ipu, first, stop)), [*split, stop - first])
                for first, (total, split) in before.items()
                if first <= stop
            ]
            if ways and min(ways)[0] < math.inf:
                reached[stop] = min(ways)
    return reached.get(layers, (math.inf, []))
