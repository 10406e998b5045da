"""The CIFAR ResNet of Graphcore's rounding tutorial, which differs from the textbook one.

Convolutions have biases, one batch norm opens each block, and the shortcut that halves the image is a
2x2 convolution. Padding, initialisation and batch norm's epsilon are Keras's, as in the original.
"""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core.image_sizes import ImageSize, sides

from .sizes import require_image_size

_SECTION_WIDTHS = (16, 32, 64)


class SameConv2d(nn.Conv2d):
    """A convolution with TensorFlow's "same" padding: an odd pixel goes below and to the right."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int, image_size: ImageSize) -> None:
        rows, columns = (max(kernel - (side % stride or stride), 0) for side in sides(image_size))
        super().__init__(in_channels, out_channels, kernel, stride, padding=(rows // 2, columns // 2))
        self.uneven = (0, columns % 2, 0, rows % 2)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, self.uneven) if any(self.uneven) else input)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, image_size: ImageSize) -> None:
        super().__init__()
        self.output_size = [-(-side // stride) for side in sides(image_size)]
        self.norm = nn.BatchNorm2d(in_channels, eps=1e-3)
        self.conv1 = SameConv2d(in_channels, out_channels, 3, stride, image_size)
        self.conv2 = SameConv2d(out_channels, out_channels, 3, 1, self.output_size)
        self.shortcut = nn.Identity() if stride == 1 else SameConv2d(in_channels, out_channels, 2, stride, image_size)

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm(features)
        return F.relu(self.conv2(F.relu(self.conv1(features))) + self.shortcut(features))


class PooledClassifier(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mean(dim=(2, 3)))


class ResNet(nn.Module):
    """Three sections of N blocks, for a depth of `layers` = 6N + 2."""

    def __init__(self, channels: int, image_size: ImageSize, classes: int, layers: int = 8) -> None:
        super().__init__()
        if layers < 8 or layers % 6 != 2:
            raise ValueError(f"A ResNet's depth is 6N + 2 (8, 14, 20, ...), not {layers}")
        require_image_size("resnet", image_size, least=5)
        width = _SECTION_WIDTHS[0]
        self.stem = SameConv2d(channels, width, 3, 1, image_size)
        blocks = []
        for section_width in _SECTION_WIDTHS:
            for _ in range((layers - 2) // 6):
                block = ResidualBlock(width, section_width, 1 if section_width == width else 2, image_size)
                blocks.append(block)
                width, image_size = section_width, block.output_size
        self.layers = nn.Sequential(*blocks)
        self.head = PooledClassifier(width, classes)
        for module in self.modules():
            if isinstance(module, (nn.Conv2d, nn.Linear)) and module.bias is not None:
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(F.relu(self.stem(images))))
