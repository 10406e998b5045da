"""Makes fashion_mini.npz: the first 600 training and 100 test images of each Fashion-MNIST class.

Run it as `python -m ipu_core.data.embedded.make_fashion_mini [FOLDER OF IDX FILES]`.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ipu_core.data.images.fashion import CLASSES, EMBEDDED, fashion_mnist


def subset(root: str | None) -> dict[str, Any]:
    full = fashion_mnist(root, mean=0.0, std=1.0)
    arrays = {}
    for name, split, per_class in (("train", full.train, 600), ("val", full.val, 100)):
        firsts = [np.flatnonzero(split.labels == label)[:per_class] for label in range(len(CLASSES))]
        rows = np.sort(np.concatenate(firsts))
        arrays[f"{name}_images"], arrays[f"{name}_labels"] = split.images[rows], split.labels[rows]
    return arrays


if __name__ == "__main__":
    np.savez_compressed(EMBEDDED, **subset(sys.argv[1] if len(sys.argv) > 1 else None))
