"""How many layers each IPU gets."""

from __future__ import annotations

from ipu_core.config import InputError
from ipu_core.config.checks import split_problems
from ipu_core.config.schema import Ipu


def split_layers(ipu: Ipu, layers: int) -> list[int]:
    """`ipu.layers_per_ipu`, where `auto` is as even as it can be: the split of a model that we know nothing of."""
    problems = split_problems(ipu, layers)
    if problems:
        raise InputError(*problems)
    if not isinstance(ipu.layers_per_ipu, str):
        return list(ipu.layers_per_ipu)
    share, extra = divmod(layers, ipu.stages)
    # The ends are served last, since they also hold the stem and the head.
    order = [*range(1, ipu.stages - 1), ipu.stages - 1, 0]
    return [share + (stage in order[:extra]) for stage in range(ipu.stages)]
