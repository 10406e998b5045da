"""Keeping a trace's stand-in tensors, which hold no data, from outliving it."""

from __future__ import annotations

import contextlib
from typing import Iterator

from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from .._nested import tensors_in


@contextlib.contextmanager
def forgetting_stand_ins(model: nn.Module) -> Iterator[None]:
    """Put back the attributes of each module on which `forward` leaves a tensor, such as a cached mask.

    All of that module's are put back, since a cache often has a flag or a length beside it.
    """
    before = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes, buffers in before:
            if any(isinstance(tensor, FakeTensor) for tensor in tensors_in(vars(module))):
                for table, saved in ((vars(module), attributes), (attributes["_buffers"], buffers)):
                    table.clear()
                    table.update(saved)
