"""Normalising images on the device, to which they travel as bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core.data import ImageData


class Pixels(nn.Module):
    """From bytes to (pixel / 255 - mean) / std, in float32."""

    def __init__(self, data: ImageData) -> None:
        super().__init__()
        mean, std = (np.asarray(each, dtype=np.float64).reshape(-1, 1, 1) for each in (data.mean, data.std))
        self.scale: Any
        self.shift: Any
        for name, values in (("scale", 1 / (255 * std)), ("shift", mean / std)):
            if values.size == 1:
                setattr(self, name, values.item())
            else:
                self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, images: Tensor) -> Tensor:
        # Only the wrapped model moves to the IPU, and a user's LightningModule does not hold this one.
        scale, shift = (x.to(images.device) if isinstance(x, Tensor) else x for x in (self.scale, self.shift))
        return images.to(torch.float32) * scale - shift
