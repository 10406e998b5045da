"""The images on which a trained model is scored. Whichever they are, they are seen as the run saw its own."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from typing import Any, Mapping

import numpy as np

from ipu_core.assembly import components
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import FOLDER, IMAGE_TARGETS, SYNTHETIC
from ipu_core.data import ImageData, Split
from ipu_core.data.notes import some
from ipu_core.runs.saved import SavedRun, recorded_fingerprint

from .inputs import ScoredData, moved

_PLACE = ("root", "csv", "val_csv")
_COLUMNS = ("file_column", "label_column")
_SELECTION = ("val_share", "train_samples", "val_samples")

_log = logging.getLogger(__name__)


def scored_images(
    run: SavedRun, original: Config, inputs: ImageData, config: Config, keys: set[str], chosen: bool, split: str
) -> ScoredData:
    """As `Inputs.scored`. `inputs` has the run's classes and preprocessing."""
    target = config.data.target
    unfit = InputError(f"The run's preprocessing cannot be applied to the samples of {target}.")
    if config.data.is_ours and target not in IMAGE_TARGETS:
        raise unfit
    try:
        data = _build(run, original, config, keys, inputs, split)
    except InputError as error:
        if chosen or "root" not in IMAGE_TARGETS.get(target, ()):
            raise
        raise moved(error) from error
    if not data.images():
        raise unfit

    recorded = recorded_fingerprint(run.summary)
    is_own = data.record["fingerprint"] == recorded if recorded else not chosen
    if not chosen and not is_own:
        _log.warning(
            f"Warning: {data.source} has changed since the run (its fingerprint is {data.record['fingerprint']}, "
            f"and was {recorded}). The scores may differ, and a seeded split may now hold training images."
        )
    scored_then = run.summary["data"].get("test_fingerprint") if recorded and split == "test" else None
    if is_own and scored_then not in (None, data.record.get("test_fingerprint")):
        is_own = False
        if not chosen:
            _log.warning(f"Warning: the test split of {data.source} has changed since the run.")
    if chosen and not is_own and getattr(data, split) and original.data.target == FOLDER:
        _warn_of_training_images(run, original, inputs, getattr(data, split))
    for note in data.notes:
        if note.startswith("Warning") and "no training samples" not in note:
            _log.warning(note)
    for fault in data.record.get("skipped_files", ()):
        _log.warning(f"Warning: skipped, since {fault}")
    return ScoredData(_as_trained(data, inputs, split), is_own)


def _warn_of_training_images(run: SavedRun, original: Config, inputs: ImageData, scored: Split) -> None:
    """Other data may be a changed copy of the run's own, whose split can no longer be told."""
    if scored.contents is None:
        return
    own: Any = None
    with contextlib.suppress(InputError):
        own = _build(run, original, original, set(), inputs, "val")
    if own is None or own.record["fingerprint"] != recorded_fingerprint(run.summary):
        _log.warning(
            "Warning: the run's own data has moved or changed, so these images cannot be compared with it. "
            "If they come from it, they may include images that the model trained on, which flatter the scores."
        )
        return
    seen = int(np.isin(scored.contents, own.train.contents).sum())
    if seen:
        _log.warning(
            f"Warning: the model trained on {seen:,} of these {len(scored):,} images, which flatter the scores."
        )


def _build(run: SavedRun, original: Config, config: Config, keys: set[str], inputs: ImageData, split: str) -> Any:
    target, arguments = config.data.target, config.data.arguments
    if target not in IMAGE_TARGETS:
        return components.build_data(config)
    # `_as_trained` sets the normalisation, once the channels are known to fit.
    fixed: dict[str, Any] = {"mean": 0, "std": 1, "eval_resize": None, "target_kind": inputs.target_kind}
    if target == SYNTHETIC:
        fixed.update(channels=inputs.channels, image_size=inputs.image_size)
    if target == FOLDER:
        fixed.update(inputs.preprocessing.to_json(), classes=list(inputs.classes), use_test=split == "test")

    def build(chosen: Mapping[str, Any]) -> Any:
        return components.build(dataclasses.replace(config.data, arguments={**chosen, **fixed}))

    if target != FOLDER:
        return build(arguments)
    if original.data.target != FOLDER:
        return build({**arguments, "evaluation_only": True})

    before = original.data.arguments
    own = {**before, **{name: arguments[name] for name in keys}}
    if "root" in keys and _place(own) != _place(before):
        # It may be the run's own folder in a new place, and all of that would include the training images.
        with contextlib.suppress(InputError):
            unchanged = {**own, **{name: before[name] for name in (*_SELECTION, "split_seed")}}
            if build(unchanged).record["fingerprint"] == recorded_fingerprint(run.summary):
                before = unchanged
    if _place(own) == _place(before):
        if any(own[name] != before[name] for name in ("val_share", "split_seed")):
            _log.warning("Warning: this is not the run's own split, so it may hold images that the model trained on.")
        return build(own)
    # What the run's config says of the tables and parts of its own folder does not hold for another.
    stale = {*_SELECTION, "csv", "val_csv", "test_csv", *(() if keys & {"csv", "val_csv"} else _COLUMNS)} - keys
    return build({**arguments, **dict.fromkeys(stale), "evaluation_only": True})


def _place(arguments: Mapping[str, Any]) -> list[str | None]:
    root, *tables = (arguments[name] for name in _PLACE)
    return [root and os.path.realpath(os.path.expanduser(root)), *tables]


def _as_trained(data: ImageData, inputs: ImageData, split: str) -> ImageData:
    if data.channels != inputs.channels:
        raise InputError(f"{data.source} has {data.channels}-channel images, but the model takes {inputs.channels}.")
    scored, wanted = getattr(data, split), inputs.preprocessing
    if scored is not None:
        is_ready = not scored.in_files and scored.images.shape[1:] == wanted.shape and wanted.eval_resize is None
        labels = _renumbered(scored.labels, data, inputs) if inputs.classes else scored.labels
        scored = Split(scored.images, labels, None if is_ready else wanted, workers=scored.workers)
    return dataclasses.replace(inputs, source=data.source, record=data.record, **{split: scored})


def _renumbered(labels: np.ndarray, data: ImageData, inputs: ImageData) -> np.ndarray:
    """In the order of the run's classes, matched by name. `labels` are class numbers, or rows of flags."""
    numbers = {name: number for number, name in enumerate(inputs.classes)}
    renumbered = np.array([numbers.get(name, -1) for name in data.classes], np.int64)
    present = np.unique(labels) if labels.ndim == 1 else np.flatnonzero(labels.any(axis=0))
    unknown = [data.classes[label] for label in present.tolist() if renumbered[label] < 0]
    if unknown:
        raise InputError(
            f"{data.source} has classes that the run lacks: {some(unknown, 10)}. "
            f"The run's are {some(inputs.classes, 20)}."
        )
    if labels.ndim == 1:
        return renumbered[labels]
    flags = np.zeros((len(labels), len(numbers)), bool)
    flags[:, renumbered[present]] = labels[:, present]
    return flags
