"""A Vision Transformer: pre-norm layers, a class token and learned positions."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core.image_sizes import ImageSize, sides

NORM_EPS = 1e-6
_DEFAULT_PATCHES_PER_SIDE = 4
_PRETRAINING_HEAD_BIAS = -10.0


def default_patch_size(image_size: ImageSize) -> int:
    return -(-math.isqrt(math.prod(sides(image_size))) // _DEFAULT_PATCHES_PER_SIDE)


def patch_grid(image_size: ImageSize, patch_size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The rows and columns of patches, and the padding below and to the right that makes the last ones whole."""
    height, width = sides(image_size)
    return (-(-height // patch_size), -(-width // patch_size)), (-height % patch_size, -width % patch_size)


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, image_size: ImageSize, patch_size: int, width: int, dropout: float) -> None:
        super().__init__()
        # Padding up to whole patches keeps the pixels that the convolution would leave out.
        self.grid, self.padding = patch_grid(image_size, patch_size)
        patches = math.prod(self.grid)
        self.projection = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, patches + 1, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, images: Tensor) -> Tensor:
        if any(self.padding):
            images = F.pad(images, (0, self.padding[1], 0, self.padding[0]))
        patches = self.projection(images).flatten(2).transpose(1, 2)
        # Layers follow their input's dtype, but a bare float32 parameter would promote all that follows.
        class_token = self.class_token.to(patches.dtype).expand(patches.shape[0], -1, -1)
        return self.dropout(torch.cat([class_token, patches], dim=1) + self.positions.to(patches.dtype))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        batch, length, width = tokens.shape
        query, key, value = (
            projection(tokens).view(batch, length, self.heads, -1).transpose(1, 2)  # batch, head, token, feature
            for projection in (self.query, self.key, self.value)
        )
        # Scaling before the product keeps the scores inside float16's range.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        attended = self.dropout(scores.softmax(dim=-1)) @ value
        return self.output(attended.transpose(1, 2).reshape(batch, length, width))


class EncoderLayer(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        dropout: float,
        attention_dropout: float = 0.0,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps=norm_eps)
        self.attention = SelfAttention(width, heads, attention_dropout)
        self.halfway = nn.Identity()  # Names the point between the two halves, for hooks.
        self.mlp_norm = nn.LayerNorm(width, eps=norm_eps)
        self.mlp = nn.Sequential(nn.Linear(width, mlp_width), nn.GELU(), nn.Linear(mlp_width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.halfway(tokens + self.dropout(self.attention(self.attention_norm(tokens))))
        return tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))


class ClassTokenHead(nn.Module):
    def __init__(self, width: int, classes: int, tanh: bool, norm_eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=norm_eps)
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.Tanh()) if tanh else nn.Identity()
        self.classifier = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classifier(self.hidden(self.norm(tokens[:, 0])))


class ViT(nn.Module):
    """Without a `patch_size`, a square is cut into 4 x 4 patches, and another shape into about as many."""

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
        init: str = "torch",
        freeze: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"A ViT's width ({width}) must be a multiple of its heads ({heads})")
        if head not in ("linear", "tanh") or init not in ("torch", "pretraining"):
            raise ValueError(f"A ViT's head is linear or tanh, and its init torch or pretraining, not {head}, {init}")
        norm_eps = norm_eps or NORM_EPS
        patch_size = patch_size or default_patch_size(image_size)
        self.embedding = PatchEmbedding(channels, image_size, patch_size, width, dropout)
        self.layers = nn.Sequential(
            *(EncoderLayer(width, heads, mlp_width, dropout, attention_dropout, norm_eps) for _ in range(layers))
        )
        self.head = ClassTokenHead(width, classes, head == "tanh", norm_eps)
        if init == "pretraining":
            self._initialise_for_pretraining()
        if freeze:
            for part in (self.embedding, self.layers, self.head.norm):
                part.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(images)))

    def _initialise_for_pretraining(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight)
            elif isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(parameter)
        nn.init.constant_(self.head.classifier.bias, _PRETRAINING_HEAD_BIAS)
