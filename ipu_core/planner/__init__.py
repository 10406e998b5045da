"""Deciding how a model is laid out over IPUs."""

from .split import split_layers

__all__ = ["split_layers"]
