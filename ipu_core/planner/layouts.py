"""The ways in which the `ipu` group can lay a surveyed model out, and the best of them."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Mapping, NamedTuple, Sequence

from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.config.parse import spell
from ipu_core.config.schema import TENSORFLOW
from ipu_core.pipeline import can_group, least_accumulation

from .search import best_split
from .split import split_layers

# The survey's labels for the segments that follow a layer, and a layer's first half.
AFTER_LAYER, HALFWAY = "layer", "halfway"


class Layout(NamedTuple):
    layers_per_ipu: list[int]
    head_returns: bool = False  # The head is one more stage on IPU 0, since it shares a weight with the stem.
    estimate: profiling.Estimate | None = None
    note: str = ""  # Why there is no estimate, or what to know of it.
    breaches: Sequence[str] = ()  # What the SDK would refuse in the forward pass.
    warnings: Sequence[str] = ()  # Of Python values that compiling freezes.


class Layouts:
    """Part 0 of the survey is the stem, the layers follow, and the last part is the head."""

    def __init__(
        self, survey: profiling.Survey, storage: Mapping[int, profiling.Storage], config: Config, layers: int
    ) -> None:
        self._survey = survey
        self._ipu = config.ipu
        self._layers = layers
        self._estimator = profiling.Estimator(survey, _setting(config, storage))
        head = layers + 1
        used = {each.name: each.parts for each in survey.weights if each.is_parameter and len(each.parts) > 1}
        self._head_returns = self._ipu.stages > 1 and any((each[0], each[-1]) == (0, head) for each in used.values())
        # What runs after the last layer counts as part of it, unless the model names it as its head.
        self._tied_to_no_head = {name for name, parts in used.items() if (parts[0], parts[-1]) == (0, layers)}
        self._ties: dict[int, str] = {}  # Parts at which an IPU cannot begin, each with the weight that it would cut.
        for name, parts in used.items():
            if self._head_returns and parts[-1] == head:
                parts = (0, *parts[:-1])
            between = range(parts[0] + 1, parts[-1] + 1)
            self._ties.update(dict.fromkeys(between, name))

    def choose(self) -> Layout:
        """The split that the config lists, or else the quickest that fits, or else the one that needs least memory."""
        ipu = self._ipu
        least = least_accumulation(ipu.stages + 1)
        if self._head_returns and ipu.gradient_accumulation < least:
            raise InputError(
                f"The model's head shares a weight with its stem, so it is one more stage on IPU 0. "
                f"{ipu.stages + 1} stages need ipu.gradient_accumulation={least} or more."
            )
        listed = split_layers(ipu, self._layers)
        split = listed if ipu.layers_per_ipu != "auto" or ipu.stages == 1 else self._search() or listed
        self._check(split)
        breaches = [each.text for each in self._survey.breaches]
        return Layout(split, self._head_returns, self.estimate(split), "", breaches, self._survey.warnings)

    def estimate(self, split: list[int]) -> profiling.Estimate:
        bounds = [0, *itertools.accumulate(split)]
        stages = [stage for ipu in range(len(split)) for stage in self._stages(ipu, bounds[ipu], bounds[ipu + 1])]
        return self._estimator.estimate(sorted(stages))

    def _search(self) -> list[int] | None:
        estimator, capacity = self._estimator, self._estimator.setting.chip.capacity

        @functools.lru_cache(maxsize=None)
        def work(*share: int) -> float:
            return estimator.picoseconds(self._stages(*share)) if self._can_hold(*share) else math.inf

        @functools.lru_cache(maxsize=None)
        def memory(*share: int) -> float:
            return estimator.load(self._stages(*share)).total_bytes if self._can_hold(*share) else math.inf

        search = functools.partial(best_split, self._layers, self._ipu.stages)
        quickest = search(work)
        if quickest is None or self.estimate(quickest).verdict != "too_large":
            return quickest
        return search(lambda *share: work(*share) if memory(*share) <= capacity else math.inf) or search(memory)

    def _can_hold(self, ipu: int, first: int, stop: int) -> bool:
        holds_head = ipu == self._ipu.stages - 1 and not self._head_returns
        can_begin = self._survey.entries.get(first + 1) == 1 and first + 1 not in self._ties
        return ipu == 0 or (can_begin and (stop > first or holds_head))

    def _check(self, split: list[int]) -> None:
        chosen = self._ipu.layers_per_ipu != "auto"
        name = f"ipu.layers_per_ipu={spell(split)}" if chosen else f"No split over {len(split)} IPUs works. {split}"
        remedy = "Use ipu.layers_per_ipu=auto." if chosen else "Use fewer ipu.stages."
        if self._head_returns and not split[-1]:
            raise InputError(f"{name} leaves the last IPU empty, as the head shares a weight with the stem. {remedy}")
        for ipu, first in enumerate(itertools.accumulate(split[:-1]), start=1):
            if first + 1 in self._ties:
                if self._ties[first + 1] in self._tied_to_no_head:
                    remedy = (
                        "If an output layer shares it with the stem, give the model a `head` property that returns "
                        "that layer. It then runs on IPU 0."
                    )
                where = f"layer {first}" if first < self._layers else "the head"
                raise InputError(
                    f"{name} begins IPU {ipu} at {where}, but all that use the weight {self._ties[first + 1]} "
                    f"must share an IPU. {remedy}"
                )

    def _stages(self, ipu: int, first: int, stop: int) -> list[profiling.Stage]:
        """Those of an IPU that holds the layers from `first` up to `stop`."""
        count, head = self._ipu.stages + self._head_returns, self._layers + 1
        parts = range(first + 1 if ipu else 0, head + 1 if ipu == count - 1 else stop + 1)
        recomputation, middle = self._ipu.recomputation, 1 + first + (stop - first) // 2
        checkpoints = frozenset(
            number
            for number, (part, label) in enumerate(self._survey.segments if recomputation != "stages" else ())
            if label == AFTER_LAYER or (label == HALFWAY and recomputation == "half_layers" and part == middle)
        )
        stages = [profiling.Stage(ipu, count, ipu, parts, checkpoints)]
        if ipu == 0 and self._head_returns:
            stages.append(profiling.Stage(count - 1, count, 0, range(head, head + 1)))
        return stages


def _setting(config: Config, storage: Mapping[int, profiling.Storage]) -> profiling.Setting:
    ipu, tensorflow = config.ipu, config.trainer.target == TENSORFLOW
    shares = ipu.memory_proportion
    each_ipu = shares if isinstance(shares, list) else [] if shares is None else [shares] * ipu.stages
    return profiling.Setting(
        profiling.CHIPS[ipu.chip],
        ipu.gradient_accumulation,
        storage,
        off_chip=ipu.optimizer_state == "off_chip",
        shards=ipu.replicas if ipu.optimizer_sharding else 1,
        proportions=dict(enumerate(each_ipu)),
        schedule="interleaved" if tensorflow and not can_group(ipu.stages, ipu.gradient_accumulation) else "grouped",
        stashes_current=not tensorflow,
    )
