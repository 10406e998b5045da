"""What an optimiser keeps for each weight. It reads only what the SDK's optimisers expose too."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Mapping, NamedTuple

import torch

from ipu_core.formats import Emulation


class Storage(NamedTuple):
    """Bytes for each element of a weight."""

    accumulator: float
    states: tuple[float, ...]


def optimizer_storage(optimizer: torch.optim.Optimizer, emulation: Emulation | None = None) -> Mapping[int, Storage]:
    """By each parameter's `id`. An IPU updates one that is in no group by the optimiser's defaults."""
    found: dict[int, Storage] = defaultdict(lambda: _storage(optimizer, optimizer.defaults, emulation))
    for group in optimizer.param_groups:
        found.update(dict.fromkeys(map(id, group["params"]), _storage(optimizer, group, emulation)))
    return found


def _storage(optimizer: Any, group: Mapping[str, Any], emulation: Emulation | None) -> Storage:
    def size(setting: str) -> float:
        half = (emulation.momentum if setting else emulation.accumulators).bits / 8 if emulation else 2
        return half if getattr(optimizer, f"{setting}accum_type", None) == torch.float16 else 4

    first, second = size("first_order_momentum_"), size("second_order_momentum_")
    if "momentum" not in group:
        return Storage(size(""), (first, second))
    # A momentum of 0 that may change later needs its tensor from the start.
    variable = hasattr(optimizer, "variable_attrs") and not optimizer.variable_attrs.isConstant("momentum")
    has_velocity = bool(group["momentum"]) or variable
    if "alpha" in group:
        return Storage(size(""), (first, *[second] * (bool(group.get("centered")) + has_velocity)))
    if getattr(optimizer, "use_combined_accum", False):
        return Storage(0, (group["params"][0].element_size() if group.get("params") else 4,))
    return Storage(size(""), (size("velocity_"),) * has_velocity)
