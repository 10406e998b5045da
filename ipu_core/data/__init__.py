"""Data sets, and the order in which a run reads them."""

from .fashion import fashion_mini, fashion_mnist
from .generated import synthetic
from .images import ImageData, Split

__all__ = ["ImageData", "Split", "fashion_mini", "fashion_mnist", "synthetic"]
