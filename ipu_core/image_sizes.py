"""An image size is one number for a square, and (height, width) otherwise."""

from __future__ import annotations

from typing import Sequence, Union

ImageSize = Union[int, Sequence[int]]


def sides(size: ImageSize) -> tuple[int, int]:
    """Height and width."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    return height, width


def simplest(size: ImageSize) -> ImageSize:
    """The form that models are given and runs save."""
    height, width = sides(size)
    return height if height == width else (height, width)


def in_words(size: ImageSize) -> str:
    height, width = sides(size)
    return str(height) if height == width else f"{height} x {width}"
