"""A residual multilayer perceptron, for the rows of a table."""

from __future__ import annotations

import math

from torch import Tensor, nn

from ipu_core.config import InputError
from ipu_core.config.limits import check_memory
from ipu_core.image_sizes import ImageSize, sides


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class _Layer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.output = _zeroed(nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        return values + self.output(self.dropout(self.hidden(values).relu()))


class MLP(nn.Module):
    """It starts as a linear model that gives 0, so a small table's few steps are not spent on undoing noise.

    A table gives `features`. An image's pixels are taken as one row.
    """

    def __init__(
        self,
        classes: int,
        features: int | None = None,
        channels: int | None = None,
        image_size: ImageSize | None = None,
        layers: int = 2,
        width: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        features = features or (channels * math.prod(sides(image_size)) if channels and image_size else None)
        if not features:
            raise InputError(
                'model=mlp needs data=table, images, or a Dataset with model_arguments = {"features": N, "classes": M}.'
            )
        check_memory(4 * width * (features + 2 * layers * width + classes), "This model", "Lower model.width.")
        self.stem = nn.Linear(features, width)
        self.layers = nn.Sequential(*(_Layer(width, dropout) for _ in range(layers)))
        self.head = _zeroed(nn.Linear(width, classes))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.layers(self.stem(inputs.flatten(1))))
