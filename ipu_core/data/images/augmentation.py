"""Random changes to training images. Only `Random.random` is drawn from, since Python keeps its stream stable."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageOps

from .policy import apply_policy
from .preprocessing import Preprocessing

_WIDEST = 4 / 3
_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Augmentation:
    random_crop: float | None = None  # The least share of the area that a crop keeps.
    flip: bool = False
    auto_augment: bool = False

    def __bool__(self) -> bool:
        return self.random_crop is not None or self.flip or self.auto_augment

    @property
    def zoom(self) -> float:
        """The most that a crop enlarges the picture."""
        return 1 if self.random_crop is None else math.sqrt(_WIDEST / self.random_crop)

    def apply(self, image: Image.Image, preprocessing: Preprocessing, random: Random) -> Image.Image:
        if self.random_crop is None:
            image = preprocessing.fit(image)
        else:
            _, height, width = preprocessing.shape
            image = image.crop(crop_box(*image.size, self.random_crop, random, width / height))
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        if self.flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
        return apply_policy(image, random) if self.auto_augment else image


def crop_box(
    width: int, height: int, least_area: float, random: Random, aspect: float = 1
) -> tuple[int, int, int, int]:
    """Inception's crop: a uniform share of the area, with a log-uniform aspect ratio of 3/4 to 4/3 times `aspect`."""
    for _ in range(_CROP_ATTEMPTS):
        area = width * height * (least_area + (1 - least_area) * random.random())
        ratio = aspect * _WIDEST ** (2 * random.random() - 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(random.random() * (width - across + 1)), int(random.random() * (height - down + 1))
            return left, top, left + across, top + down
    across = min(width, max(1, round(height * _WIDEST * aspect)))
    down = min(height, max(1, round(width * _WIDEST / aspect)))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
