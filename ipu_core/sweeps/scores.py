"""Which numbers of a summary are scores, and which way is better."""

from __future__ import annotations

from typing import Collection, Iterable

# Those of our own tasks. Of the names that a run has, the first here is its main score.
_HIGHER_IS_BETTER = {
    "perplexity": False,
    "accuracy": True,
    "f1": True,
    "rmse": False,
    **dict.fromkeys(("balanced_accuracy", "auroc", "top5", "mean_average_precision", "r2"), True),
    **dict.fromkeys(("mae", "loss"), False),
}


def scores_among(names: Iterable[str], split: str) -> list[str]:
    return sorted({name for name in names if name.startswith(f"{split}_")} - {f"{split}_samples"})


def higher_is_better(score: str) -> bool | None:
    """None for a user's own score."""
    split, _, name = score.partition("_")
    return _HIGHER_IS_BETTER.get(name) if split in ("train", "val", "test") else None


def main_scores(scores: Collection[str], split: str) -> list[str]:
    """The task's main score, and its loss."""
    first = next((name for name in _HIGHER_IS_BETTER if f"{split}_{name}" in scores), "loss")
    return [f"{split}_{name}" for name in dict.fromkeys((first, "loss")) if f"{split}_{name}" in scores]
