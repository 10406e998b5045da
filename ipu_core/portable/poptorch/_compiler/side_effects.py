"""Keeping a trace's stand-in tensors, which hold no data, from outliving it."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from .._logging import logger
from .._nested import tensors_in


@contextlib.contextmanager
def forgetting_stand_ins(model: nn.Module) -> Iterator[None]:
    """Put back the attributes of each module on which `forward` leaves a tensor, such as a cached mask.

    All of that module's are put back, since a cache often has a flag or a length beside it.
    """
    before = [(module, dict(vars(module))) for module in model.modules()]
    collections = [
        (name, value, list(value) if isinstance(value, list) else dict(value))
        for _, attributes in before
        for name, value in attributes.items()
        if isinstance(value, (list, dict))
    ]
    try:
        yield
    finally:
        for module, attributes in before:
            if _holds_stand_ins(vars(module)):
                _put_back(vars(module), attributes)
        for name, collection, saved in collections:
            if _holds_stand_ins(collection):
                _put_back(collection, saved)
                if not name.startswith("_"):
                    logger.warning(f"forward runs once, on shapes, so what it puts in {name} is dropped. Return it.")


def _holds_stand_ins(value: Any) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_in(value))


def _put_back(collection: Any, saved: Any) -> None:
    collection.clear()
    (collection.extend if isinstance(collection, list) else collection.update)(saved)
