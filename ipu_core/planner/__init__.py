"""Deciding how a model is laid out over IPUs, and whether they would hold it."""

from .layouts import Layout, Layouts
from .split import split_layers

__all__ = ["Layout", "Layouts", "split_layers"]
