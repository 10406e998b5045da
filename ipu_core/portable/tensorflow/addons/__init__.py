"""`ipu_tensorflow_addons`, as far as its Keras layers."""

from ...absent import absent_from
from . import keras

__all__ = ["keras"]
__getattr__ = absent_from("ipu_tensorflow_addons", "docs/tensorflow.md")
