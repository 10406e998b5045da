"""An optimiser's settings as the device sees them: a snapshot, some of it compiled in."""

from __future__ import annotations

import functools
import inspect
import logging
import math
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from . import optim
from ._logging import logger
from ._optimizer_base import PER_GROUP
from ._runtime import rules
from .poptorch_core import Error

# Each accepted class, with the PopTorch class that has its settings.
_CLASSES: dict[type, Any] = {
    **{cls: cls for cls in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB)},
    torch.optim.SGD: optim.SGD,
    torch.optim.Adam: optim.Adam,
    torch.optim.AdamW: optim.AdamW,
    torch.optim.RMSprop: optim.RMSprop,
}
# These choose the program itself, so they are constants whatever `variable_attrs` says.
_STRUCTURAL = (
    "nesterov",
    "centered",
    "bias_correction",
    "use_combined_accum",
    "use_tf_variant",
    "max_grad_norm",
)
_TORCH_CONSTANTS = ("betas", "alpha")
_HOST_ONLY = ("foreach", "fused", "capturable", "differentiable")  # They choose among torch's implementations.
# The SDK's compiler has these names for them. The others are in camel case.
_LOGGED_AS = {"lr": "learning_rate", "velocity_accum_type": "first_order_momentum_accum_type"}


def accepted_class(optimizer: torch.optim.Optimizer) -> type:
    for cls in type(optimizer).__mro__:
        if cls in _CLASSES:
            return cls
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}. Use SGD, Adam, AdamW or RMSprop from "
        "torch.optim or poptorch.optim, or poptorch.optim.LAMB."
    )


@functools.lru_cache(maxsize=None)
def _argument_defaults(cls: type) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(cls).parameters.items()}


@functools.lru_cache(maxsize=None)
def _group_settings(kind: Any) -> list[str]:
    others = {"params", *_HOST_ONLY, *kind._EXTRAS}
    return [*(name for name in _argument_defaults(kind) if name not in others), *PER_GROUP]


class OptimizerSettings:
    """`groups` ends with one more group, the optimiser's defaults, for parameters that are in none."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._class = accepted_class(optimizer)
        kind = _CLASSES[self._class]
        self._name = "AdamW" if optimizer.defaults.get("decoupled_weight_decay") else kind.__name__
        shared = {"max_grad_norm": math.inf}
        shared.update({name: getattr(optimizer, name, default) for name, default in kind._EXTRAS.items()})
        names = _group_settings(kind)
        self.groups: list[dict[str, Any]] = [
            {**shared, **{name: _plain(group[name]) for name in names if name in group}}
            for group in (*optimizer.param_groups, optimizer.defaults)
        ]
        self._members = [[id(each) for each in group["params"]] for group in optimizer.param_groups]
        self._constants: list[list[str]] = []

    def compile(self, optimizer: torch.optim.Optimizer) -> rules.Rule:
        """Fix the constants, and choose the rule."""
        for group in self.groups:
            constants = [name for name in group if self._is_constant(optimizer, name, group[name])]
            self._constants.append(constants)
            group["has_velocity"] = bool(group.get("momentum")) or "momentum" not in constants
        self._log()
        if self.groups[0].get("use_combined_accum"):
            return rules.CombinedSGD()
        return getattr(rules, self._name)()

    def update(self, new: OptimizerSettings) -> None:
        if new._name != self._name:
            raise Error(f"The model was compiled for {self._name}, and cannot change to {new._name}.")
        if new._members != self._members:
            raise Error("The optimiser's parameter groups cannot change once the model is compiled.")
        for group, constants, changed in zip(self.groups, self._constants, new.groups):
            for name in constants:
                if changed.get(name, group[name]) != group[name]:
                    raise Error(
                        f"The optimiser's {name} was compiled as the constant {group[name]}, and cannot change to "
                        f"{changed[name]}. To vary a number, pass it to a poptorch.optim constructor."
                    )
        self.update_variables(new.groups)

    def update_variables(self, groups: list[dict[str, Any]]) -> None:
        """Take the values that are not compiled in. Before `compile`, that is all of them."""
        before = [dict(group) for group in self.groups]
        for group, changed, constants in zip(self.groups, groups, self._constants or [[]] * len(groups)):
            group.update({name: value for name, value in changed.items() if name not in constants})
        if self._constants and self.groups != before:
            self._log()

    def group_numbers(self, parameters: Sequence[Tensor]) -> list[int]:
        numbers = {member: number for number, members in enumerate(self._members) for member in members}
        return [numbers.get(id(parameter), len(self._members)) for parameter in parameters]

    def _log(self) -> None:
        """What the device has now, under PopART's names."""
        if not logger.isEnabledFor(logging.DEBUG):
            return
        for number, (group, constants) in enumerate(zip(self.groups, self._constants)):
            is_default = number == len(self._members)
            shown: list[str] = []
            for name, value in group.items():
                is_shared = (name in _CLASSES[self._class]._EXTRAS and name not in PER_GROUP) or name == "max_grad_norm"
                if name != "has_velocity" and (is_default or not is_shared):
                    shown += _as_logged(name, value, "default_" * (is_default and not is_shared), name in constants)
            owner = "graph" if is_default else f"group {number}"
            logger.debug(f"Updating {owner} optimizer with {self._name}, {', '.join(shown)}, on the device")

    def _is_constant(self, optimizer: torch.optim.Optimizer, name: str, value: Any) -> bool:
        if name in _STRUCTURAL or name.endswith("accum_type"):
            return True
        if isinstance(optimizer, optim.Optimizer):
            return optimizer.variable_attrs.isConstant(name)
        return name != "lr" and (name in _TORCH_CONSTANTS or value == _argument_defaults(self._class).get(name, value))


def _as_logged(name: str, value: Any, prefix: str, is_constant: bool) -> Iterator[str]:
    for part, each in zip(("beta1", "beta2"), value) if name == "betas" else [(_LOGGED_AS.get(name, name), value)]:
        first, *others = (prefix + part).split("_")
        text = f"{each:g}" if isinstance(each, (int, float)) else str(each).replace("torch.", "")
        yield f"{first}{''.join(map(str.capitalize, others))}={text}{' (const)' * is_constant}"


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value
