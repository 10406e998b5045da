"""The check that a network's strides leave something of the image."""

from ipu_core.config import InputError


def require_image_size(model: str, image_size: int, least: int) -> None:
    if image_size < least:
        raise InputError(
            f"model={model} needs images of at least {least} pixels, but these have {image_size}. Use model=vit."
        )
