"""What our data sets hold, for the commands that do not read them."""

from __future__ import annotations

from typing import NamedTuple

from .data_keys import FOLDER


class Sizes(NamedTuple):
    channels: int
    image_size: int
    classes: int
    train_samples: int | None


# Where the config leaves them open. A folder's are ImageNet's, and `synthetic` states all of its own.
USUAL_SIZES = {
    "ipu_core.data.fashion_mini": Sizes(1, 28, 10, 6_000),
    "ipu_core.data.fashion_mnist": Sizes(1, 28, 10, 60_000),
    "ipu_core.data.cifar10": Sizes(3, 32, 10, 50_000),
    FOLDER: Sizes(3, 224, 1000, None),
}
