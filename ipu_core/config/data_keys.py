"""The keys of each of our own data sets."""

from __future__ import annotations

from .rules import NULL, POSITIVE, TEXT, Rule, number, whole

_PIXELS = {"mean": number(), "std": POSITIVE}

DATA_TARGETS: dict[str, dict[str, Rule]] = {
    "ipu_core.data.fashion_mini": _PIXELS,
    "ipu_core.data.fashion_mnist": {"root": TEXT | NULL, **_PIXELS},
    "ipu_core.data.synthetic": {
        "train_samples": whole(1),
        "val_samples": whole(1),
        "channels": whole(1),
        "image_size": whole(1),
        "classes": whole(2),
        **_PIXELS,
    },
}
