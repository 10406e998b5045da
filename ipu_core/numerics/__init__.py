"""The IPU's float16 arithmetic, on half values held in float32 tensors."""

from ipu_core.numerics.build import BuildError, library_path
from ipu_core.numerics.convolution import (
    conv_half_partials,
    conv_input_grad_half_partials,
    conv_weight_grad_half_partials,
)
from ipu_core.numerics.keys import Keys, fold
from ipu_core.numerics.native import available_paths, use_path
from ipu_core.numerics.partials import matmul_half_partials
from ipu_core.numerics.rounding import round_half_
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
    "round_half_",
    "use_path",
]
