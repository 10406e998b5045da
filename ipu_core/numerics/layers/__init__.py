"""Float32 layers in C++, for the sizes at which torch's spend much of their time outside the arithmetic.

They take torch's shapes in any layout, and give channels-last images. They differ from torch's only in the order of
float32 sums.
"""

from .adam import adam_step
from .batch_norm import BatchNorm
from .convolution import Convolution
from .library import Library, current_library
from .pooling import MaxPool

__all__ = ["BatchNorm", "Convolution", "Library", "MaxPool", "adam_step", "current_library"]
