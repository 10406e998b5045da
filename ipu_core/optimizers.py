"""The `optimizer` group's targets: PopTorch's optimisers, from the backend in use."""

from __future__ import annotations

from typing import Any

from ipu_core import backend


def sgd(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.SGD(params, **settings)


def adam(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.Adam(params, **_with_float_betas(settings))


def adamw(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.AdamW(params, **_with_float_betas(settings))


def lamb(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.LAMB(params, **settings)


def _with_float_betas(settings: dict[str, Any]) -> dict[str, Any]:
    # The command line reads the 0 of [0,0.99] as an integer, which torch refuses.
    return {**settings, "betas": tuple(map(float, settings["betas"]))}
