"""What the name of a score tells: its split, and whether more is better."""

from __future__ import annotations

import re

_SPLITS = {"train": "train|training", "val": "val|valid|validation", "test": "test"}
_MODES = {
    **dict.fromkeys(("loss", "error", "perplexity", "mae", "mse", "rmse"), "min"),
    **dict.fromkeys(("accuracy", "acc", "top5", "f1", "precision", "recall", "auroc", "auc", "r2"), "max"),
}


def score_name(logged: str) -> str:
    """A run's name for what a LightningModule logs: `val/acc` and `acc/val` are both `val_acc`."""
    for pattern in ("(?:{})[_/](.+)", "(.+)[_/](?:{})"):
        for split, words in _SPLITS.items():
            if match := re.fullmatch(pattern.format(words), logged):
                return f"{split}_{match[1]}"
    return logged


def mode_of(name: str) -> str | None:
    """Gives "min" or "max" by the last word, or None where that leaves a doubt."""
    words = re.split(r"[_/]", re.sub(r"_epoch$", "", score_name(name)).lower())
    return None if {"neg", "negative"} & {*words} else _MODES.get(words[-1])
