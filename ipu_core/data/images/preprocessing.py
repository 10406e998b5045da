"""How a picture becomes a model's input. A run saves this, so that prediction sees what evaluation saw."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Mapping

import numpy as np
from PIL import Image

from ipu_core.config import InputError
from ipu_core.config.data_keys import PREPROCESSING

from .decoding import as_shown, open_image, reading

# A JPEG is decoded at a fraction of its size only while it keeps this many pixels for each one that is needed.
_OVERSAMPLING = 2


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    channels: int
    image_size: int
    # The shorter side goes to this size, and the centre is cut out. None squeezes the whole picture into the square.
    eval_resize: int | None = None
    background: int = 255  # The grey that shows through transparent pixels.

    def __post_init__(self) -> None:
        if self.eval_resize is not None and self.eval_resize < self.image_size:
            raise InputError(
                f"data.eval_resize={self.eval_resize} is less than the {self.image_size} pixels to be cut from it. "
                f"Use {self.image_size} or more, or null."
            )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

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
        side = max(self.eval_resize or 0, self.image_size * zoom)
        with reading(path) as (file, _):
            image = open_image(file)
            image.draft(None, (int(_OVERSAMPLING * side),) * 2)
            return as_shown(image, self.channels, self.background)

    def fit(self, image: Image.Image) -> Image.Image:
        size = self.image_size
        if self.eval_resize is None:
            return image if image.size == (size, size) else image.resize((size, size), Image.Resampling.BILINEAR)
        # Only the part that is kept is resized, so a long thin picture costs no more than a square one.
        edges = []
        for side in image.size:
            resized = side * self.eval_resize // min(image.size)
            start = round((resized - size) / 2)
            edges.append((start * side / resized, (start + size) * side / resized))
        (left, right), (top, bottom) = edges
        return image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, right, bottom))


def channels_first(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
