"""The twin of `models/cnn.py`."""

from __future__ import annotations

import tensorflow as tf

from ipu_core.image_sizes import ImageSize, sides

from .layers import BatchNorm, Chain, Staged, conv, dense, in_float32

_WIDTH = 32


def _convolution_part(name: str, channels: int) -> Chain:
    normalised = (conv(f"{name}.0", channels, _WIDTH, 3), BatchNorm(f"{name}.1", _WIDTH, 1e-5))
    return Chain(name, *normalised, tf.nn.relu, lambda x: tf.nn.max_pool2d(x, 3, 3, "VALID"))


class CNN(Staged):
    def __init__(self, channels: int, image_size: ImageSize, classes: int) -> None:
        height, width = (((side - 2) // 3 - 2) // 3 for side in sides(image_size))
        features = _WIDTH * height * width
        layers = [
            _convolution_part("layers.0", channels),
            _convolution_part("layers.1", _WIDTH),
            Chain("flatten", lambda x: tf.reshape(tf.transpose(x, (0, 3, 1, 2)), (-1, features))),
            Chain("hidden", dense("layers.3", features, 256)),
            Chain("relu", tf.nn.relu),
            Chain("logits", dense("layers.5", 256, classes)),
            Chain("log_softmax", in_float32(tf.nn.log_softmax)),
        ]
        super().__init__("cnn", Chain("stem"), layers, Chain("head"))
