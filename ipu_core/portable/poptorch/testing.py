"""What PopTorch gives to tests."""

from __future__ import annotations

from typing import Any

import torch


def allclose(t1: Any, t2: Any) -> bool:
    """Whether two tensors, or two nests of tuples and lists of them, are alike in structure and close in value."""
    if isinstance(t1, torch.Tensor) and isinstance(t2, torch.Tensor):
        return t1.shape == t2.shape and torch.allclose(t1.double(), t2.double())
    if isinstance(t1, (list, tuple)) and isinstance(t2, (list, tuple)):
        return len(t1) == len(t2) and all(map(allclose, t1, t2))
    return False
