"""Searching for the least change that brings a replay close to float32's. Every candidate is replayed."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Iterable, NamedTuple, Sequence

from ipu_core.backend import Rounding
from ipu_core.config.schema import Precision

from .replay import Bench, Compiled, Measured

MOST_COMPILATIONS = 24
_ALLOWED_SATURATION = 1e-4
_HEADROOM = 32  # Gradients will be larger in some steps than in these few batches.
_SCALE_ATTEMPTS = 3
_SCALES = (2.0**-24, 2.0**48)
_WORDS = ("true", "false", "null", "inf", "nan", "y", "n", "yes", "no", "on", "off")


class Outcome(NamedTuple):
    held: tuple[str, ...]  # The modules in float32. The model itself is named "".
    loss_scale: float
    measured: list[Measured]

    @property
    def error(self) -> float:
        """The worst of any module's weight gradient."""
        return max((error for each in self.measured for error in each.gradient_errors.values()), default=0.0)

    @property
    def roundings(self) -> list[Rounding]:
        return [rounding for each in self.measured for rounding in each.roundings]

    @property
    def saturates(self) -> bool:
        return any(map(saturates, self.roundings))


def saturates(rounding: Rounding) -> bool:
    """A block format clips its largest values by design."""
    return not rounding.format.block and rounding.tally.saturated > _ALLOWED_SATURATION * rounding.tally.seen


def default_tolerance(roundings: Iterable[Rounding]) -> float:
    """Above the noise that the coarsest format makes anyway, and below the error of a lost range, which is 1."""
    bits = min((each.format.mantissa_bits for each in roundings), default=23)
    return min(0.75, max(0.2, 3 * 2.0**-bits))


class Search:
    def __init__(self, bench: Bench, compiled: Compiled, first: Outcome, tolerance: float) -> None:
        self._bench, self._tolerance, self._loss_scale = bench, tolerance, first.loss_scale
        self._tried: dict[tuple[str, ...], Outcome] = {(): self._with_best_scale(compiled, first)}
        self.is_complete = True  # Whether it ended before its limit.

    def passes(self, outcome: Outcome) -> bool:
        return outcome.error <= self._tolerance and not outcome.saturates

    def least_change(self) -> Outcome | None:
        """None if not even the whole model in float32 will do."""
        outcome = self._tried[()]
        while not self.passes(outcome):
            # One at a time at first, since the later suspects are mostly victims of the first.
            added = suspects(outcome)[: 2 ** max(0, len(self._tried) - 3)]
            if not added or len(self._tried) >= MOST_COMPILATIONS:
                whole = self._try([""])
                return whole if self.passes(whole) else None
            outcome = self._try([*outcome.held, *added])
        size = len(outcome.held)
        while size > 1:
            size = -(-size // 2)
            outcome = self._without_spare_groups(outcome, size)
        return outcome

    def _without_spare_groups(self, best: Outcome, size: int) -> Outcome:
        names = best.held
        for start in range(0, len(names), size):
            rest = tuple(name for name in best.held if name not in names[start : start + size])
            if rest not in self._tried and len(self._tried) >= MOST_COMPILATIONS:
                self.is_complete = False
            elif self.passes(self._try(rest)):
                best = self._try(rest)
        return best

    def _try(self, names: Sequence[str]) -> Outcome:
        held = tuple(name for name in self._bench.modules if name in names and not _is_inside(name, names))
        if held not in self._tried:
            compiled = Compiled(self._bench, holding(self._bench.config.precision, held))
            outcome = Outcome(held, self._loss_scale, compiled.measure(self._loss_scale))
            self._tried[held] = self._with_best_scale(compiled, outcome)
        return self._tried[held]

    def _with_best_scale(self, compiled: Compiled, outcome: Outcome) -> Outcome:
        """The run's own loss scale, unless another passes where that fails, or halves the error."""
        best, forward = outcome, [each for each in outcome.roundings if each.kind != "gradients"]
        if any(saturates(each) or each.error > 0.5 for each in forward):  # No loss scale reaches those.
            return outcome
        for _ in range(_SCALE_ATTEMPTS):
            scale = _fitting_scale(outcome)
            if self.passes(best) or scale == outcome.loss_scale:
                break
            outcome = Outcome(outcome.held, scale, compiled.measure(scale))
            if self.passes(outcome) or outcome.error < best.error / 2:
                best = outcome
        return best


def suspects(outcome: Outcome) -> list[str]:
    """Modules whose own rounding does harm: the worst in the order of execution, and then the rest by their harm."""
    roundings = [each for each in outcome.roundings if each.module and (each.error or saturates(each))]
    worst = max((each.error for each in roundings), default=0.0)
    severe = [each for each in roundings if each.error >= worst / 2 or saturates(each)]
    severe.sort(key=lambda each: each.kind == "gradients")  # Any set of weights' forward pass comes first.
    ranked = dict.fromkeys(each.module for each in (*severe, *sorted(roundings, key=lambda each: -each.error)))
    return [name for name in ranked if name not in outcome.held]


def _is_inside(name: str, others: Sequence[str]) -> bool:
    return any(name.startswith(f"{other}.") for other in others)


def _fitting_scale(outcome: Outcome) -> float:
    """The power of two that puts the largest gradient just under its format's largest, with headroom."""
    gradients = [each for each in outcome.roundings if each.kind == "gradients" and not each.is_scaled]
    fills = [each.highest / each.format.largest for each in gradients if each.format.exponent_bits < 8]
    if not fills:
        return outcome.loss_scale
    wanted = outcome.loss_scale / (_HEADROOM * max(fills) or 2.0**-12)
    return 2.0 ** math.floor(math.log2(min(max(wanted, _SCALES[0]), _SCALES[1])))


def holding(precision: Precision, modules: Sequence[str]) -> Precision:
    kept = dict.fromkeys(precision.layers or {}, "float32") if "" in modules else precision.layers or {}
    layers = {**kept, **dict.fromkeys(map(_pattern, modules), "float32")}
    return dataclasses.replace(precision, layers={_as_key(key): name for key, name in layers.items()} or None)


def _pattern(module: str) -> str:
    """One that Hydra's grammar takes, whatever the module is called."""
    return re.sub(r"[^A-Za-z0-9_.\-]", "?", module) or "*"


def _as_key(pattern: str) -> str:
    """Hydra would read some names as a number or a flag."""
    return f"/{pattern}" if re.match(r"[-+.]?\d", pattern) or pattern.lower() in _WORDS else pattern
