"""What all of PopTorch's optimisers share."""

from __future__ import annotations

from typing import Any, Callable, ClassVar, Iterable

import torch

from ._logging import logger
from ._runtime import rules

PER_GROUP = ("velocity_scaling", "max_weight_norm")
# The automatic loss scale's factor, as PopART names it and as our checkpoints do.
_POPARTS_FACTOR, _OUR_FACTOR = "lossScaleUpdateFactor", "LossScaleFactor"


class VariableAttributes:
    """Which settings `setOptimizer` may change once the model is compiled."""

    def __init__(self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]) -> None:
        self._variable = set(variable_attributes)
        self._known = set(allowed_attributes)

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

    # The settings beyond torch's, with their defaults. All but `PER_GROUP` are attributes of the optimiser.
    _EXTRAS: ClassVar[dict[str, Any]] = {}
    _has_loaded_settings = False  # They go to the device with the state that they came with.

    def _configure(self, arguments: dict[str, Any]) -> None:
        """Takes the `locals()` of a constructor."""
        settings = {name: value for name, value in arguments.items() if name not in ("self", "params")}
        given = {name: value for name, value in settings.items() if value is not None}
        super().__init__(arguments["params"], **{name: given[name] for name in given if name not in self._EXTRAS})
        for name, default in self._EXTRAS.items():
            value = given.get(name, default)
            if name.endswith("accum_type") and value not in (torch.float16, torch.float32):
                raise AssertionError(f"{name} must be torch.float16 or torch.float32, not {value!r}")
            if name != "velocity_scaling":
                setattr(self, name, value)
            if name == "max_weight_norm" or (name == "velocity_scaling" and given.get("use_combined_accum")):
                self.defaults[name] = value
                for group in self.param_groups:
                    group.setdefault(name, value)
        self.variable_attrs = VariableAttributes(given, settings)
        self._saved_state: dict[str, torch.Tensor] | None = None  # Waiting to be sent to the device.
        self._read_device_state: Callable[[], dict[str, torch.Tensor]] | None = None

    def _ipu_state(self) -> dict[str, torch.Tensor] | None:
        if self._saved_state is None and self._read_device_state:
            return self._read_device_state()
        return self._saved_state

    def has_state(self) -> bool:
        """Whether it has a device's state: one was loaded, or its model has been compiled."""
        return self._saved_state is not None or self._read_device_state is not None

    def state_dict(self) -> dict[str, Any]:
        return self.get_state_dict()

    def get_state_dict(self) -> dict[str, Any]:
        state = self._ipu_state()
        if state is not None:  # All of PopART's state is floating-point, the count of steps too.
            state = {
                _POPARTS_FACTOR if name == _OUR_FACTOR else name: value if value.is_floating_point() else value.double()
                for name, value in state.items()
            }
        settings = {name: getattr(self, name) for name in self._EXTRAS if name not in PER_GROUP}
        numbers = {name: torch.tensor(float(each)) for name, each in settings.items() if isinstance(each, (int, float))}
        return {**super().state_dict(), "ipu_state": state, "ipu_param": None if state is None else numbers}

    def load_state_dict(self, state: Any = None, state_dict: Any = None) -> None:  # type: ignore[override]
        """The argument has the SDK's name, and torch's."""
        state = state_dict if state is None else state
        _check_is_ipu_state(state)
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.set_state_dict(state)
        self._has_loaded_settings = self._saved_state is not None

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Take only the device's part of a `state_dict()`."""
        _check_is_ipu_state(state)
        self._saved_state = state["ipu_state"] and {
            _OUR_FACTOR if name == _POPARTS_FACTOR else name: value for name, value in state["ipu_state"].items()
        }
        for name, saved in (state["ipu_param"] or {}).items():
            if name in self._EXTRAS and torch.tensor(getattr(self, name), dtype=saved.dtype) != saved:
                logger.warning(f"The state was saved with {name}={saved.item()}, but it stays {getattr(self, name)}.")

    def __getstate__(self) -> dict[str, Any]:
        # torch's keeps only its own attributes.
        names = ["variable_attrs", *(name for name in self._EXTRAS if name in vars(self))]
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


def _check_is_ipu_state(state: dict[str, Any]) -> None:
    if not state:
        raise RuntimeError("The optimizer state dictionary is empty, so it cannot be loaded.")
    if "ipu_state" not in state or "ipu_param" not in state:
        raise RuntimeError("Only IPU optimizer states can be loaded, and this one lacks ipu_state or ipu_param.")
