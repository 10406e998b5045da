"""The `optimizer` group's targets: PopTorch's optimisers, from the backend in use."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ipu_core import backend
from ipu_core.config import InputError

_RECIPE_MAX_WEIGHT_NORM = 65535.0
_KINDS = ("SGD", "Adam", "AdamW", "RMSprop")


def sgd(params: Any, decay_1d: bool = True, max_grad_norm: float | None = None, **settings: Any) -> Any:
    if max_grad_norm is not None:
        # PopTorch's SGD clips before it divides the loss scale out.
        settings["max_grad_norm"] = float(max_grad_norm * settings.get("loss_scaling", 1))
    return backend.poptorch().optim.SGD(_groups(params, decay_1d), **settings)


def adam(params: Any, decay_1d: bool = True, **settings: Any) -> Any:
    return backend.poptorch().optim.Adam(_groups(params, decay_1d), **_with_float_betas(settings))


def adamw(params: Any, decay_1d: bool = True, **settings: Any) -> Any:
    return backend.poptorch().optim.AdamW(_groups(params, decay_1d), **_with_float_betas(settings))


def lamb(params: Any, decay_1d: bool = True, **settings: Any) -> Any:
    if not decay_1d:
        settings["max_weight_norm"] = _RECIPE_MAX_WEIGHT_NORM
    return backend.poptorch().optim.LAMB(_groups(params, decay_1d, max_weight_norm=0.0), **_with_float_betas(settings))


def own(configured: Any, **settings: Any) -> Any:
    """PopTorch's counterpart of what `configure_optimizers` gave, since only that takes a loss scale."""
    if isinstance(configured, dict) and set(configured) == {"optimizer"}:
        configured = configured["optimizer"]
    if isinstance(configured, (list, tuple)) and len(configured) == 1:
        (configured,) = configured
    if not isinstance(configured, torch.optim.Optimizer):
        raise InputError("Without a training_step, configure_optimizers must return one optimiser and no scheduler.")
    check_own(configured)
    optim, name = backend.poptorch().optim, type(configured).__name__
    if name in ("SGD", "RMSprop") and "first_order_momentum_accum_type" in settings:
        if not configured.defaults["momentum"]:
            raise InputError(
                "precision.momentum has nothing to store, since the optimiser has no momentum. Use "
                "precision.momentum=float32."
            )
        if name == "SGD":
            settings["velocity_accum_type"] = settings.pop("first_order_momentum_accum_type")
    if isinstance(configured, optim.Optimizer):
        for setting, value in settings.items():
            setattr(configured, setting, value)
        return configured
    kind = getattr(optim, "AdamW" if configured.defaults.get("decoupled_weight_decay") else name)
    taken = inspect.signature(kind).parameters
    defaults = {setting: value for setting, value in configured.defaults.items() if setting in taken}
    return kind(configured.param_groups, **defaults, **settings)


def check_own(optimizer: torch.optim.Optimizer) -> None:
    for flag in ("amsgrad", "maximize"):
        if any(group.get(flag) for group in optimizer.param_groups):
            raise InputError(f"configure_optimizers sets {flag}=True, which PopTorch's optimisers lack.")
    name = type(optimizer).__name__
    is_torchs = name in _KINDS and type(optimizer) is getattr(torch.optim, name)
    if not is_torchs and not isinstance(optimizer, backend.poptorch().optim.Optimizer):
        raise InputError(f"An IPU cannot run the optimiser {name}. Use torch's {', '.join(_KINDS)}, or optimizer=lamb.")


def _groups(params: Any, decay_1d: bool, **exemptions: float) -> Any:
    if decay_1d:
        return params
    params = list(params)
    groups: list[dict[str, Any]] = [
        {"params": [each for each in params if each.dim() > 1]},
        {"params": [each for each in params if each.dim() <= 1], "weight_decay": 0.0, **exemptions},
    ]
    return [group for group in groups if group["params"]]


def _with_float_betas(settings: dict[str, Any]) -> dict[str, Any]:
    # The SDK refuses a list, and torch the integer that the command line makes of the 0 in [0,0.99].
    return {**settings, "betas": tuple(map(float, settings["betas"]))} if "betas" in settings else settings
