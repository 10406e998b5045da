"""What PopTorch gives to tests."""

from __future__ import annotations

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Whether two tensors, or two nests of tuples and lists of them, are alike in structure and close in value."""
    if isinstance(ref, torch.Tensor) and isinstance(other, torch.Tensor):
        return ref.shape == other.shape and torch.allclose(ref.double(), other.double())
    if isinstance(ref, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(ref) == len(other) and all(map(allclose, ref, other))
    return False
