"""What an executor refuses, or warns of, in each optimiser that it is given."""

from __future__ import annotations

import numbers
from typing import Any, Iterable

import torch

from .. import strict
from . import optim
from ._logging import logger
from ._optimizer_base import PER_GROUP
from ._optimizer_settings import _CLASSES, accepted_class
from .enums import MeanReductionStrategy
from .options import Options
from .poptorch_core import Error

_NUMBERS = ("lr", "momentum", "dampening", "weight_decay", "eps", "alpha", *PER_GROUP)


class OptimizerChecks:
    """The first optimiser decides which attributes are expected. One that appears later is probably misspelt."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self._options = options
        self._attributes = set(vars(optimizer)) | {"step", "variable_attrs"}  # A scheduler wraps `step`.
        self._group_keys = {key for group in (optimizer.defaults, *optimizer.param_groups) for key in group}
        self._reported: set[str] = set()

    def check_new(self, optimizer: torch.optim.Optimizer) -> None:
        cls = accepted_class(optimizer)
        if cls is not type(optimizer):
            logger.warning(
                f"Optimizer `{type(optimizer).__name__}` is subclassed from {cls.__name__}, and runs as that: the "
                "device ignores its overrides."
            )
        if any(optimizer.state.values()):
            logger.warning("The optimiser has state from steps on the host, which the device does not use.")
        if any(group.get("amsgrad") for group in optimizer.param_groups):
            raise ValueError("PopTorch does not support amsgrad=True: it has only non-amsgrad Adam and AdamW.")
        if any(group.get("maximize") for group in optimizer.param_groups):
            raise ValueError("PopTorch does not support maximize=True.")
        if len({bool(group.get("centered")) for group in optimizer.param_groups}) > 1:
            strict.breach("centered", AssertionError("All parameter groups need the same value of 'centered'."))
        extras = _CLASSES[cls]._EXTRAS
        self._attributes |= {*extras} - {*PER_GROUP}
        for name in extras:
            if name not in PER_GROUP and any(name in group for group in optimizer.param_groups):
                self._report(f"{name} has no effect in a parameter group. Pass it to a poptorch.optim constructor.")

    def check_settings(self, optimizer: torch.optim.Optimizer, is_compiled: bool) -> None:
        """Also makes the changes that the SDK makes for an optimiser: to the options, and to what is variable."""
        for group in optimizer.param_groups:
            _check_types(group)
        self._expect("optimizer attribute", vars(optimizer), self._attributes)
        self._expect("default group variable", optimizer.defaults, self._group_keys)
        for number, group in enumerate(optimizer.param_groups):
            self._expect(f"group {number} attribute", group, self._group_keys)
        training = self._options.Training
        if isinstance(optimizer, optim.Optimizer) and training.automatic_loss_scaling:
            optimizer.variable_attrs.markAsVariable("loss_scaling")
        is_half = getattr(optimizer, "accum_type", None) == torch.half
        if is_half and not getattr(optimizer, "use_combined_accum", False):
            running = MeanReductionStrategy.Running
            if is_compiled and training.meanAccumulationAndReplicationReductionStrategy is not running:
                raise HalfAccumulatorTooLate(
                    "A float16 accum_type needs MeanReductionStrategy.Running, but the model is already compiled."
                )
            training._values["meanAccumulationAndReplicationReductionStrategy"] = running  # They are frozen.

    def _expect(self, what: str, names: Iterable[str], expected: set[str]) -> None:
        extra = [name for name in names if name not in expected and not str(name).startswith("_")]
        if extra:
            self._report(f"Ignoring unexpected {what} {extra}. Options.relaxOptimizerAttributesChecks() hides this.")

    def _report(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            (logger.debug if self._options._relax_optimizer_checks else logger.warning)(text)


class HalfAccumulatorTooLate(Error, ValueError):
    """The SDK raises the second, and any other change of a constant is the first."""


def _check_types(group: dict[str, Any]) -> None:
    for name in _NUMBERS:
        if not isinstance(group.get(name, 0), numbers.Number):
            strict.breach("optimiser setting", AssertionError(f"Expected a number for {name}, not {group[name]!r}."))
    if not isinstance(group.get("betas", ()), tuple):
        strict.breach("optimiser setting", AssertionError(f"Expected a pair for betas: a tuple, not {group['betas']}."))
