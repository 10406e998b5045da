"""PopTorch's optimisers.

Given to `trainingModel`, they only carry settings. They also work as ordinary optimisers on the host.
Passing None for an argument selects its default, and makes it a constant of the compiled program.
"""

from __future__ import annotations

import math
from typing import Any, Callable, ClassVar, Iterable

import torch

from ._logging import logger
from ._runtime import rules

_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENTUM_TYPES = {
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}
_PER_GROUP = ("velocity_scaling", "max_weight_norm")


class VariableAttributes:
    """Which settings `setOptimizer` may change once the model is compiled."""

    def __init__(self, variable: Iterable[str], known: Iterable[str]) -> None:
        self._variable = set(variable)
        self._known = set(known)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._checked(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._checked(attr))

    def _checked(self, attr: str) -> str:
        if attr not in self._known:
            raise AssertionError(f"Unknown attribute {attr!r}. This optimiser has {sorted(self._known)}")
        return attr


class Optimizer(torch.optim.Optimizer):
    """What PopTorch adds to a torch optimiser: more settings, constants, and state on the device."""

    # The settings beyond torch's, with their defaults. All but `_PER_GROUP` are attributes of the optimiser.
    _EXTRAS: ClassVar[dict[str, Any]] = {}

    def _configure(self, params: Any, arguments: dict[str, Any], extras: dict[str, Any]) -> None:
        unknown = sorted(set(extras) - set(self._EXTRAS))
        if unknown:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        given = {name: value for name, value in {**arguments, **extras}.items() if value is not None}
        super().__init__(params, **{name: value for name, value in given.items() if name in arguments})
        for name, default in self._EXTRAS.items():
            value = given.get(name, default)
            if name.endswith("accum_type") and value not in (torch.float16, torch.float32):
                raise AssertionError(f"{name} must be torch.float16 or torch.float32, not {value!r}")
            if name in _PER_GROUP:
                self.defaults[name] = value
                for group in self.param_groups:
                    group.setdefault(name, value)
            else:
                setattr(self, name, value)
        self.variable_attrs = VariableAttributes(given, [*arguments, *self._EXTRAS])
        self._saved_state: dict[str, torch.Tensor] | None = None  # Waiting to be sent to the device.
        self._read_device_state: Callable[[], dict[str, torch.Tensor]] | None = None

    def _ipu_state(self) -> dict[str, torch.Tensor] | None:
        if self._saved_state is None and self._read_device_state:
            return self._read_device_state()
        return self._saved_state

    def state_dict(self) -> dict[str, Any]:
        state = self._ipu_state()
        settings = {name: getattr(self, name) for name in self._EXTRAS if name not in _PER_GROUP}
        numbers = {name: torch.tensor(value) for name, value in settings.items() if isinstance(value, (int, float))}
        return {**super().state_dict(), "ipu_state": state, "ipu_param": None if state is None else numbers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "ipu_state" not in state_dict or "ipu_param" not in state_dict:
            raise RuntimeError("This is not the state of a PopTorch optimiser: it lacks ipu_state or ipu_param.")
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self._saved_state = state_dict["ipu_state"]

    def __getstate__(self) -> dict[str, Any]:
        # torch's keeps only its own attributes.
        names = ["variable_attrs", *(name for name in self._EXTRAS if name not in _PER_GROUP)]
        ours = {name: getattr(self, name) for name in names}
        return {
            **super().__getstate__(),
            **ours,
            "_saved_state": self._ipu_state(),
            "_read_device_state": None,
        }

    def _step_on_host(self, rule: rules.Rule, closure: Callable[[], Any] | None, **settings: Any) -> Any:
        """For the rules that torch does not have."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                weights = parameter.detach().flatten().clone()
                bucket = rules.Bucket(weights, [len(weights)], parameter.grad.flatten().clone(), state)
                rule.apply(bucket, bucket.gradient, {**group, **settings}, int(state["step"]))
                parameter.detach().copy_(weights.view(parameter.shape))
        return loss


class SGD(Optimizer, torch.optim.SGD):
    _EXTRAS: ClassVar[dict[str, Any]] = {
        **_COMMON,
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        **extras: Any,
    ) -> None:
        arguments = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        self._configure(params, arguments, extras)
        if extras.get("velocity_scaling") not in (None, 1) and not extras.get("use_combined_accum"):
            logger.warning("velocity_scaling is ignored without use_combined_accum=True.")


class _AdamArguments(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        **extras: Any,
    ) -> None:
        arguments = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        self._configure(params, arguments, extras)


class Adam(_AdamArguments, torch.optim.Adam):
    _EXTRAS: ClassVar[dict[str, Any]] = {**_COMMON, **_MOMENTUM_TYPES, "max_grad_norm": math.inf}


class AdamW(_AdamArguments, torch.optim.AdamW):
    _EXTRAS: ClassVar[dict[str, Any]] = {**Adam._EXTRAS, "bias_correction": True}


class RMSprop(Optimizer, torch.optim.RMSprop):
    _EXTRAS: ClassVar[dict[str, Any]] = {**_COMMON, **_MOMENTUM_TYPES, "use_tf_variant": False}
    use_tf_variant: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        **extras: Any,
    ) -> None:
        arguments = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        self._configure(params, arguments, extras)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step_on_host(rules.RMSprop(), closure, use_tf_variant=self.use_tf_variant, has_velocity=True)


class _LambDefaults(torch.optim.Optimizer):
    """LAMB's part that would be torch's, if torch had it."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("LAMB needs lr, eps and weight_decay of 0 or more, and betas in [0, 1)")
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))


class LAMB(Optimizer, _LambDefaults):
    _EXTRAS: ClassVar[dict[str, Any]] = {
        **_COMMON,
        **_MOMENTUM_TYPES,
        "bias_correction": True,
        "max_weight_norm": 65500.0,
    }
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        **extras: Any,
    ) -> None:
        arguments = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self._configure(params, arguments, {**extras, "bias_correction": bias_correction})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step_on_host(rules.LAMB(), closure, bias_correction=self.bias_correction)
