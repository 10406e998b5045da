"""Arithmetic in float16 and in narrower formats, on values held in float32 tensors."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ipu_core.numerics.build import BuildError, library_path
from ipu_core.numerics.keys import Keys, fold

if TYPE_CHECKING:
    from ipu_core.numerics.convolution import (
        conv_half_partials,
        conv_input_grad_half_partials,
        conv_weight_grad_half_partials,
    )
    from ipu_core.numerics.native import available_paths, use_path
    from ipu_core.numerics.partials import matmul_half_partials
    from ipu_core.numerics.rounding import round_, round_half_
    from ipu_core.numerics.scaled import quantize, round_scaled
    from ipu_core.numerics.tally import Tally

__all__ = [
    "BuildError",
    "Keys",
    "Tally",
    "available_paths",
    "conv_half_partials",
    "conv_input_grad_half_partials",
    "conv_weight_grad_half_partials",
    "fold",
    "library_path",
    "matmul_half_partials",
    "quantize",
    "round_",
    "round_half_",
    "round_scaled",
    "use_path",
]

_ON_TORCH = {
    "Tally": "tally",
    "available_paths": "native",
    "conv_half_partials": "convolution",
    "conv_input_grad_half_partials": "convolution",
    "conv_weight_grad_half_partials": "convolution",
    "matmul_half_partials": "partials",
    "quantize": "scaled",
    "round_": "rounding",
    "round_half_": "rounding",
    "round_scaled": "scaled",
    "use_path": "native",
}


def __getattr__(name: str) -> Any:
    # On demand, so that a TensorFlow program need not import torch.
    if name not in _ON_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_ON_TORCH[name]}"), name)
    return value
