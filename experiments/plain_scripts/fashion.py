"""The data of the PyTorch scripts: the 7,000 Fashion-MNIST images in this repository, read as a plain file."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

FILE = Path(__file__).resolve().parents[2] / "ipu_core/data/embedded/fashion_mini.npz"


def load(split, samples=None, signed=False):
    """`split` is "train" or "val". Pixels are in [0, 1], or if `signed` in [-1, 1]."""
    with np.load(FILE) as arrays:
        images, labels = (torch.from_numpy(arrays[f"{split}_{kind}"][:samples]) for kind in ("images", "labels"))
    return TensorDataset(images / 127.5 - 1 if signed else images / 255, labels.long())
