"""Data sets, and the order in which a run reads them."""

from .images.cifar import cifar10
from .images.dataset import ImageData, Split
from .images.fashion import fashion_mini, fashion_mnist
from .images.folders import folder
from .images.listing import image_files
from .images.preprocessing import Preprocessing
from .images.synthetic import synthetic
from .lightning_hooks import own
from .tables.dataset import table
from .texts.dataset import text, text_mini

__all__ = [
    "ImageData",
    "Preprocessing",
    "Split",
    "cifar10",
    "fashion_mini",
    "fashion_mnist",
    "folder",
    "image_files",
    "own",
    "synthetic",
    "table",
    "text",
    "text_mini",
]
