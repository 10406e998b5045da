"""A policy in the style of AutoAugment: one pair of operations for each image, each with a chance and a strength.

The pairs are our own choice, not the result of a search. As in AutoAugment's ImageNet policy, most change tone or
colour, and a few turn or shear the picture.
"""

from __future__ import annotations

from random import Random
from typing import Callable

from PIL import Image, ImageEnhance, ImageOps


def _grey(image: Image.Image) -> tuple[int, ...]:
    return (128,) * len(image.getbands())


def _rotate(image: Image.Image, strength: float) -> Image.Image:
    return image.rotate(30 * strength, Image.Resampling.BILINEAR, fillcolor=_grey(image))


def _shear(image: Image.Image, strength: float) -> Image.Image:
    slope = 0.3 * strength
    matrix = (1, slope, -slope * image.height / 2, 0, 1, 0)
    return image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_grey(image)
    )


# Each takes a strength from -1 to 1, whose sign is random.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "colour": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "equalise": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
    "posterise": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "rotate": _rotate,
    "sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "shear": _shear,
    "solarise": lambda image, strength: ImageOps.solarize(image, round(256 * (1 - abs(strength)))),
}

# Operation, chance, strength.
_PAIRS = (
    (("equalise", 0.7, 0), ("posterise", 0.5, 0.7)),
    (("equalise", 0.7, 0), ("rotate", 0.5, 0.9)),
    (("equalise", 0.5, 0), ("solarise", 0.5, 0.4)),
    (("equalise", 0.9, 0), ("sharpness", 0.3, 0.7)),
    (("posterise", 0.5, 0.9), ("rotate", 0.7, 0.6)),
    (("posterise", 0.7, 0.5), ("autocontrast", 0.5, 0)),
    (("solarise", 0.5, 0.6), ("autocontrast", 0.7, 0)),
    (("solarise", 0.7, 0.3), ("equalise", 0.7, 0)),
    (("rotate", 0.7, 0.8), ("colour", 0.9, 0.3)),
    (("rotate", 0.3, 0.4), ("solarise", 0.5, 0.8)),
    (("colour", 0.7, 0.5), ("contrast", 0.9, 0.8)),
    (("colour", 0.5, 0.9), ("equalise", 0.5, 0)),
    (("shear", 0.7, 0.6), ("equalise", 0.7, 0)),
    (("shear", 0.5, 0.9), ("contrast", 0.5, 0.4)),
    (("invert", 0.5, 0), ("equalise", 0.9, 0)),
    (("sharpness", 0.5, 0.9), ("colour", 0.5, 0.6)),
)


def apply_policy(image: Image.Image, random: Random) -> Image.Image:
    for name, chance, strength in _PAIRS[int(random.random() * len(_PAIRS))]:
        if random.random() < chance:
            image = OPERATIONS[name](image, strength if random.random() < 0.5 else -strength)
    return image
