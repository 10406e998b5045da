"""A small convolutional network in seven parts."""

from __future__ import annotations

from torch import Tensor, nn

from ipu_core.config import InputError

_WIDTH = 32
_SMALLEST_IMAGE = 17


def _convolution_part(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, _WIDTH, 3), nn.BatchNorm2d(_WIDTH), nn.ReLU(), nn.MaxPool2d(3))


class CNN(nn.Module):
    """Two convolutions and two linear layers. Returns log-probabilities."""

    def __init__(self, channels: int, image_size: int, classes: int) -> None:
        super().__init__()
        if image_size < _SMALLEST_IMAGE:
            raise InputError(
                f"model=cnn needs images of at least {_SMALLEST_IMAGE} pixels, but these have {image_size}. "
                "Use model=resnet or model=vit."
            )
        side = ((image_size - 2) // 3 - 2) // 3
        self.layers = nn.Sequential(
            _convolution_part(channels),
            _convolution_part(_WIDTH),
            nn.Flatten(),
            nn.Linear(_WIDTH * side * side, 256),
            nn.ReLU(),
            nn.Linear(256, classes),
            nn.LogSoftmax(dim=1),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
