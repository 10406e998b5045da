"""The twin of `models/vit.py`."""

from __future__ import annotations

import tensorflow as tf

from ipu_core.image_sizes import ImageSize
from ipu_core.models.vit import NORM_EPS, default_patch_size, patch_grid

from .layers import Chain, Dropout, LayerNorm, Part, Staged, conv, dense, in_float32, keras


class PatchEmbedding(Part):
    own = (("class_token", "class_token"), ("positions", "positions"))

    def __init__(self, channels: int, image_size: ImageSize, patch_size: int, width: int, dropout: float) -> None:
        super().__init__("embedding")
        (rows, columns), (self.below, self.right) = patch_grid(image_size, patch_size)
        patches = rows * columns
        self.projection = conv("embedding.projection", channels, width, patch_size, patch_size)
        self.class_token = self.weight("class_token", (1, 1, width), "zeros")
        self.positions = self.weight("positions", (1, patches + 1, width), keras.initializers.RandomNormal(stddev=0.02))
        self.dropout = Dropout("dropout", dropout)

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.below or self.right:
            images = tf.pad(images, [(0, 0), (0, self.below), (0, self.right), (0, 0)])
        _, length, width = self.positions.shape
        patches = tf.reshape(self.projection(images), (-1, length - 1, width))
        class_token = tf.tile(tf.cast(self.class_token, patches.dtype), (tf.shape(patches)[0], 1, 1))
        tokens = tf.concat([class_token, patches], axis=1) + tf.cast(self.positions, patches.dtype)
        return self.dropout(tokens, training=training)


class SelfAttention(Part):
    def __init__(self, name: str, width: int, heads: int, dropout: float) -> None:
        super().__init__(name)
        self.heads = heads
        self.projections = [dense(f"{name}.{each}", width, width) for each in ("query", "key", "value")]
        self.merge = dense(f"{name}.output", width, width)
        self.dropout = Dropout("dropout", dropout)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        _, length, width = tokens.shape
        features = width // self.heads
        query, key, value = (
            tf.transpose(tf.reshape(projection(tokens), (-1, length, self.heads, features)), (0, 2, 1, 3))
            for projection in self.projections
        )
        scores = tf.matmul(in_float32(lambda x: x * features**-0.5)(query), key, transpose_b=True)
        attended = tf.matmul(self.dropout(in_float32(tf.nn.softmax)(scores), training=training), value)
        return self.merge(tf.reshape(tf.transpose(attended, (0, 2, 1, 3)), (-1, length, width)))


class Residual(Chain):
    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return x + super().call(x, training)


class ViT(Staged):
    def __init__(
        self,
        channels: int,
        image_size: ImageSize,
        classes: int,
        layers: int = 4,
        width: int = 64,
        heads: int = 4,
        mlp_width: int = 128,
        patch_size: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        norm_eps: float | None = None,
        head: str = "linear",
    ) -> None:
        epsilon = norm_eps or NORM_EPS

        def encoder_layer(name: str) -> Chain:
            attention = Residual(
                "attention_half",
                LayerNorm(f"{name}.attention_norm", width, epsilon),
                SelfAttention(f"{name}.attention", width, heads, attention_dropout),
                Dropout("dropout", dropout),
            )
            mlp = Residual(
                "mlp_half",
                LayerNorm(f"{name}.mlp_norm", width, epsilon),
                dense(f"{name}.mlp.0", width, mlp_width),
                in_float32(tf.nn.gelu),
                dense(f"{name}.mlp.2", mlp_width, width),
                Dropout("dropout", dropout),
            )
            return Chain(name, attention, mlp)

        hidden = (dense("head.hidden.0", width, width), tf.tanh) if head == "tanh" else ()
        super().__init__(
            "vit",
            PatchEmbedding(channels, image_size, patch_size or default_patch_size(image_size), width, dropout),
            [encoder_layer(f"layers.{number}") for number in range(layers)],
            Chain(
                "head",
                lambda tokens: tokens[:, 0],
                LayerNorm("head.norm", width, epsilon),
                *hidden,
                dense("head.classifier", width, classes),
            ),
        )
