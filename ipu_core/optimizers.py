"""The `optimizer` group's targets: PopTorch's optimisers, from the backend in use."""

from __future__ import annotations

from typing import Any

from ipu_core import backend


def sgd(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.SGD(params, **settings)


def adam(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.Adam(params, **settings)


def adamw(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.AdamW(params, **settings)


def lamb(params: Any, **settings: Any) -> Any:
    return backend.poptorch().optim.LAMB(params, **settings)
