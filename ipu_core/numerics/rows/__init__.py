"""Row programs: a matmul, and the operations that follow it on each row, as one call of C++.

`Program` describes one, `Kernel` runs it, and `Chain` runs several. Arithmetic and rounding give torch's and
`round_`'s bits. Sums are in another order, and functions of the exponential are within a few float32 roundings of the
exact value.
"""

from .bernoulli import bernoulli, draws_as_torch
from .chain import Chain, Link
from .choice import OWN, TORCH, as_recorded, check_variable, current_library, current_matmul, recorded_matmul
from .kernel import Kernel, Output
from .native import LONGEST_WHOLE_ROW, MOST_NUMBERED_ROWS, Library, Op
from .program import Program, Rounding, Value

__all__ = [
    "LONGEST_WHOLE_ROW",
    "MOST_NUMBERED_ROWS",
    "OWN",
    "TORCH",
    "Chain",
    "Kernel",
    "Library",
    "Link",
    "Op",
    "Output",
    "Program",
    "Rounding",
    "Value",
    "as_recorded",
    "bernoulli",
    "check_variable",
    "current_library",
    "current_matmul",
    "draws_as_torch",
    "recorded_matmul",
]
