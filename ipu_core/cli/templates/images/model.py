"""A small convolutional network. It is plain PyTorch."""

from torch import Tensor, nn


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


class Net(nn.Module):
    """The data gives `channels`, `image_size` and `classes`, and conf/model/net.yaml the rest."""

    def __init__(self, channels: int, image_size: int, classes: int, width: int) -> None:
        super().__init__()
        # A pipeline shares out `layers` among its IPUs, and puts `head` on the last.
        self.layers = nn.Sequential(block(channels, width), block(width, 2 * width))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(2 * width * (image_size // 4) ** 2, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(images))
