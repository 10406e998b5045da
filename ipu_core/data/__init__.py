"""Data sets, and the order in which a run reads them."""

from .cifar import cifar10
from .fashion import fashion_mini, fashion_mnist
from .folders import folder
from .generated import synthetic
from .images import ImageData, Split
from .listing import image_files
from .preprocessing import Preprocessing

__all__ = [
    "ImageData",
    "Preprocessing",
    "Split",
    "cifar10",
    "fashion_mini",
    "fashion_mnist",
    "folder",
    "image_files",
    "synthetic",
]
