"""Row programs: a matmul, and the operations that follow it on each row, as one call of C++.

`Program` describes one, and `Kernel` runs it. Arithmetic and rounding give torch's and `round_`'s bits. Sums are in
another order, and functions of the exponential are within a few float32 roundings of the exact value.
"""

from .kernel import Kernel
from .native import LONGEST_WHOLE_ROW, Library, Op, current_library
from .program import Program, Rounding, Value

__all__ = ["LONGEST_WHOLE_ROW", "Kernel", "Library", "Op", "Program", "Rounding", "Value", "current_library"]
