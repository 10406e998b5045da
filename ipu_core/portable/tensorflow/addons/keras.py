"""`ipu_tensorflow_addons.keras`."""

from ...absent import absent_from
from . import layers

__all__ = ["layers"]
__getattr__ = absent_from("ipu_tensorflow_addons.keras", "docs/tensorflow.md")
__path__: "list[str]" = []  # So that Python looks for `layers` below it.
