"""The check that a network's strides leave something of the image."""

from ipu_core.config import InputError
from ipu_core.image_sizes import ImageSize, in_words, sides


def require_image_size(model: str, image_size: ImageSize, least: int) -> None:
    if min(sides(image_size)) < least:
        raise InputError(
            f"model={model} needs images of at least {least} pixels, but these have {in_words(image_size)}. "
            "Use model=vit."
        )
