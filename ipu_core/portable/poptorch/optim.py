"""PopTorch's optimisers.

Given to `trainingModel`, they only carry settings. They also work as ordinary optimisers on the host.
Passing None for an argument selects its default, and makes it a constant of the compiled program.
"""

from __future__ import annotations

import math
from typing import Any, Callable, ClassVar

import torch

from ._logging import logger
from ._optimizer_base import Optimizer, VariableAttributes
from ._runtime import rules

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]

_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENTUM_TYPES = {
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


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
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(locals())
        if velocity_scaling is not None and not use_combined_accum:
            logger.warning(
                "The velocity_scaling value is ignored by the separate variant: set use_combined_accum=True."
            )


class Adam(Optimizer, torch.optim.Adam):
    _EXTRAS: ClassVar[dict[str, Any]] = {**_COMMON, **_MOMENTUM_TYPES, "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(locals())


class AdamW(Optimizer, torch.optim.AdamW):
    _EXTRAS: ClassVar[dict[str, Any]] = {**Adam._EXTRAS, "bias_correction": True}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(locals())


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
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._configure(locals())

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
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._configure(locals())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step_on_host(rules.LAMB(), closure, bias_correction=self.bias_correction)
