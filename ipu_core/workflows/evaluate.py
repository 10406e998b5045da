"""Evaluating a saved run, and which overrides that may take."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from, overridden_keys
from ipu_core.config.data_keys import IMAGE_TARGETS, PREPROCESSING, SYNTHETIC, TABLE, TEXT_MINI, TEXTS
from ipu_core.formats import OPERANDS

from .reopen import Reopened, reopen

if TYPE_CHECKING:
    from ipu_core.inference.evaluate import Evaluation

SPLITS = ("val", "test")

# What can change a score, or how it is reached. Of `data`, `task` and `trainer`, that is any key not refused below.
_OPEN_GROUPS = ("data", "task", "trainer", "device")
_IPU_KEYS = "micro_batch gradient_accumulation replicas stages layers_per_ipu memory_proportion executable_cache"
_SCORING_KEYS = {
    "ipu",
    "precision",
    *(f"ipu.{name}" for name in _IPU_KEYS.split()),
    *(f"precision.{name}" for name in ("compute", "weights", "partials", "exceptions", "layers")),
    *(f"precision.products.{name}" for name in (*OPERANDS, "scaling")),
}
_TRAINING_DATA_KEYS = ("train_samples", "random_crop", "flip", "auto_augment", "use_test")
# These concern only training, but the run's values could clash with another layout or precision.
_NEUTRAL = {"accumulators": "auto", "momentum": "float32", "stochastic_rounding": "false", "loss_scale": "1"}
_NEUTRAL.update({"products.history": "0", "products.stochastic": "all"})


def reopen_to_evaluate(path: Path, overrides: Sequence[str], trust_code: bool) -> Reopened:
    """Refuses the overrides that cannot change a score."""
    names = overridden_keys(overrides)
    relaid = any(name.partition(".")[0] in ("ipu", "precision") for name in names)
    neutral = [f"precision.{name}={value}" for name, value in _NEUTRAL.items() if relaid]
    opened = reopen(path, [*overrides, *neutral], trust_code)
    target = opened.config.data.target
    problems = [f"{name} {reason}" for name in sorted(names) for reason in _objections(name, target)]
    if problems:
        raise InputError(*problems)
    return opened._replace(typed=names)


def evaluate(opened: Reopened, checkpoint: str | None, split: str) -> Evaluation:
    if split not in SPLITS:
        raise InputError(f"The split must be val or test, not {split!r}.")
    from ipu_core.inference.evaluate import evaluate_run

    with importing_from(os.getcwd(), opened.config):
        return evaluate_run(opened.run, opened.original, opened.config, opened.typed, checkpoint, split)


def _objections(name: str, data_target: str) -> Iterator[str]:
    group, _, key = name.partition(".")
    if group == "model":
        yield "cannot be changed: the weights belong to the run's own model."
    elif group == "data" and data_target in IMAGE_TARGETS:
        if key in (*PREPROCESSING, "mean", "std"):
            yield "cannot be changed: the model gets its images as it did in the run."
        elif key == "classes" and data_target != SYNTHETIC:
            yield "cannot be changed: the classes are the run's, and are matched by name."
        elif key in _TRAINING_DATA_KEYS:
            yield "concerns only training, and cannot change an evaluation."
    elif group == "data" and data_target == TABLE and key in ("ignore", "categorical", "classes"):
        yield "cannot be changed: the columns and classes are the run's, and are matched by name."
    elif group == "data" and data_target in (TEXTS, TEXT_MINI) and key in ("tokenizer", "vocabulary_size", "classes"):
        yield "cannot be changed: the tokenizer and the classes are the run's."
    elif group not in _OPEN_GROUPS and name not in _SCORING_KEYS and not name.startswith("precision.layers."):
        yield "concerns only training, and cannot change an evaluation."
