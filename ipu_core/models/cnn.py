"""A small convolutional network in seven parts."""

from __future__ import annotations

from torch import Tensor, nn

from ipu_core.image_sizes import ImageSize, sides

from .sizes import require_image_size

_WIDTH = 32


def _convolution_part(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, _WIDTH, 3), nn.BatchNorm2d(_WIDTH), nn.ReLU(), nn.MaxPool2d(3))


class CNN(nn.Module):
    """Two convolutions and two linear layers. Returns log-probabilities, unless `log_softmax` is off."""

    def __init__(self, channels: int, image_size: ImageSize, classes: int, log_softmax: bool = True) -> None:
        super().__init__()
        require_image_size("cnn", image_size, least=17)
        height, width = (((side - 2) // 3 - 2) // 3 for side in sides(image_size))
        self.layers = nn.Sequential(
            _convolution_part(channels),
            _convolution_part(_WIDTH),
            nn.Flatten(),
            nn.Linear(_WIDTH * height * width, 256),
            nn.ReLU(),
            nn.Linear(256, classes),
            nn.LogSoftmax(dim=1) if log_softmax else nn.Identity(),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
