"""How a picture becomes a model's input. A run saves this, so that prediction sees what evaluation saw."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Mapping

import numpy as np
from PIL import Image

from ipu_core.config import InputError
from ipu_core.config.data_keys import PREPROCESSING
from ipu_core.image_sizes import ImageSize, in_words, sides, simplest

from .decoding import as_shown, open_image, reading

# A JPEG is decoded at a fraction of its size only while it keeps this many pixels for each one that is needed.
_OVERSAMPLING = 2


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    channels: int
    image_size: ImageSize
    # The shorter side goes to this size, and the centre is cut out. None squeezes the whole picture in.
    eval_resize: int | None = None
    background: int = 255  # The grey that shows through transparent pixels.

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", simplest(self.image_size))
        least = min(sides(self.image_size))
        if self.eval_resize is not None and self.eval_resize < least:
            raise InputError(
                f"data.eval_resize={self.eval_resize} is less than the {in_words(self.image_size)} pixels to be cut "
                f"from it. Use {least} or more, or null."
            )

    @classmethod
    def keeping(cls, images: np.ndarray) -> Preprocessing:
        """The one that leaves these images (sample, channel, height, width) as they are."""
        return cls(images.shape[1], images.shape[2:])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return (self.channels, *sides(self.image_size))

    def to_json(self) -> dict[str, Any]:
        size = self.image_size
        return {**dataclasses.asdict(self), "image_size": list(size) if isinstance(size, tuple) else size}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Preprocessing:
        """A run saves `mean` and `std` beside these, and it is the model that applies those."""
        complete = isinstance(values, Mapping) and set(values) - {"mean", "std"} == set(PREPROCESSING)
        if not complete or not all(rule.accepts(values[name]) for name, rule in PREPROCESSING.items()):
            raise InputError(f"The saved preprocessing is damaged, or from a later version: {values}")
        return cls(**{name: values[name] for name in PREPROCESSING})

    def load(self, path: str | os.PathLike[str]) -> np.ndarray:
        """uint8: channel, height, width. An `InputError` names a file that cannot be used, and the cause."""
        return channels_first(self.fit(self.decode(path)))

    def decode(self, path: str | os.PathLike[str], zoom: float = 1) -> Image.Image:
        """The whole picture, fine enough for a part of it to be enlarged by `zoom`."""
        if self.channels not in (1, 3):
            raise InputError(f"Image files give 1 or 3 channels, but the model takes {self.channels}.")
        side = max(self.eval_resize or 0, max(sides(self.image_size)) * zoom)  # It may yet be turned upright.
        with reading(path) as (file, _):
            image = open_image(file)
            image.draft(None, (int(_OVERSAMPLING * side),) * 2)
            return as_shown(image, self.channels, self.background)

    def fit(self, image: Image.Image) -> Image.Image:
        height, width = sides(self.image_size)
        size = (width, height)
        if self.eval_resize is None:
            return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
        across, down = (side * self.eval_resize // min(image.size) for side in image.size)
        if across < width or down < height:  # The cut is more oblong than the picture, which must grow to cover it.
            across = max(width, image.width * height // image.height)
            down = max(height, image.height * width // image.width)
        # Only the part that is kept is resized, so a long thin picture costs no more than a square one.
        edges = []
        for side, resized, kept in zip(image.size, (across, down), size):
            start = round((resized - kept) / 2)
            edges.append((start * side / resized, (start + kept) * side / resized))
        (left, right), (top, bottom) = edges
        return image.resize(size, Image.Resampling.BILINEAR, box=(left, top, right, bottom))


def channels_first(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
