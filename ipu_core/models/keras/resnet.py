"""The twin of `models/resnet.py`."""

from __future__ import annotations

import tensorflow as tf

from ipu_core.image_sizes import ImageSize

from .layers import BatchNorm, Chain, Part, Staged, conv, dense

_SECTION_WIDTHS = (16, 32, 64)


class ResidualBlock(Part):
    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        super().__init__(name)
        stride = 1 if inputs == outputs else 2
        self.norm = BatchNorm(f"{name}.norm", inputs, 1e-3)
        self.conv1 = conv(f"{name}.conv1", inputs, outputs, 3, stride, "same")
        self.conv2 = conv(f"{name}.conv2", outputs, outputs, 3, 1, "same")
        self.shortcut = tf.identity if stride == 1 else conv(f"{name}.shortcut", inputs, outputs, 2, stride, "same")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.norm(x, training=training)
        return tf.nn.relu(self.conv2(tf.nn.relu(self.conv1(x))) + self.shortcut(x))


class ResNet(Staged):
    def __init__(self, channels: int, image_size: ImageSize, classes: int, layers: int = 8) -> None:
        widths = [width for width in _SECTION_WIDTHS for _ in range((layers - 2) // 6)]
        super().__init__(
            "resnet",
            Chain("first", conv("stem", channels, widths[0], 3, 1, "same"), tf.nn.relu),
            [ResidualBlock(f"layers.{i}", *pair) for i, pair in enumerate(zip(widths[:1] + widths, widths))],
            Chain("last", lambda x: tf.reduce_mean(x, axis=(1, 2)), dense("head", widths[-1], classes)),
        )
