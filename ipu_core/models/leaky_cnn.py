"""A small convolutional network whose activation is a C++ custom op."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.image_sizes import ImageSize, sides

from .sizes import require_image_size


class LeakyRelu(nn.Module):
    """The op of ops/leaky_relu.cpp inside an executor, and the same function in torch outside one."""

    def __init__(self, alpha: float = 0.01) -> None:
        super().__init__()
        self.alpha = alpha
        backend.load_custom_ops()

    def forward(self, x: Tensor) -> Tensor:
        poptorch = backend.poptorch()
        if not poptorch.isRunningOnIpu():
            return torch.where(x < 0, self.alpha * x, x)
        return poptorch.custom_op([x], "LeakyRelu", "custom.ops", 1, [x], attributes={"alpha": self.alpha})[0]


class LeakyCNN(nn.Module):
    """Two convolutions and two linear layers, in six parts."""

    def __init__(self, channels: int, image_size: ImageSize, classes: int) -> None:
        super().__init__()
        require_image_size("leaky_cnn", image_size, least=10)
        height, width = (((side - 2) // 2 - 2) // 2 for side in sides(image_size))
        self.layers = nn.Sequential(
            nn.Sequential(nn.Conv2d(channels, 32, 3), nn.MaxPool2d(2), LeakyRelu()),
            nn.Sequential(nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), LeakyRelu()),
            nn.Flatten(),
            nn.Linear(64 * height * width, 256),
            LeakyRelu(alpha=0.005),
            nn.Linear(256, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
