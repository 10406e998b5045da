"""Loading a saved run's model, and classifying image files with it."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.config.printing import printable
from ipu_core.data import image_files
from ipu_core.inference.saved_model import Predictor, load_weights
from ipu_core.runs.code import code_at, warning_of_changes

from .reopen import Reopened

_LARGEST_BATCH = 64
_BATCH_PIXELS = 2**19


@contextlib.contextmanager
def using_weights(opened: Reopened, checkpoint: str | None) -> Iterator[tuple[Mapping[str, Tensor], Path]]:
    """Give the weights and their source, with the user's modules importable. Warns if those have changed."""
    weights, source = load_weights(opened.run, checkpoint)
    with importing_from(os.getcwd(), opened.config), warning_of_changes(code_at(opened.run, source)):
        yield weights, source


@contextlib.contextmanager
def predicting(
    opened: Reopened,
    checkpoint: str | None,
    paths: Sequence[str],
    top: int | None,
    on_error: Callable[[InputError], None],
) -> Iterator[Iterator[dict[str, Any]]]:
    """Give an iterator of each file's `top` classes. A file that cannot be used goes to `on_error` instead."""
    if top is not None and top < 1:
        raise InputError(f"--top must be 1 or more, not {top}.")
    with using_weights(opened, checkpoint) as (weights, _):
        predictor = Predictor(opened.run, opened.config, weights)
        if predictor.inputs.channels not in (1, 3):
            raise InputError(f"Image files give 1 or 3 channels, but the model takes {predictor.inputs.channels}.")
        yield _results(predictor, paths, top, on_error)


def _results(
    predictor: Predictor, paths: Sequence[str], top: int | None, on_error: Callable[[InputError], None]
) -> Iterator[dict[str, Any]]:
    """One batch is in memory at a time."""
    inputs, images = predictor.inputs, _images(predictor, paths, on_error)
    _, height, width = inputs.preprocessing.shape
    size = min(max(_BATCH_PIXELS // (height * width), 1), _LARGEST_BATCH)
    while batch := list(itertools.islice(images, size)):
        files, pixels = zip(*batch)
        for file, row in zip(files, predictor.probabilities(np.stack(pixels))):
            if np.isfinite(row).all():
                ranked = {inputs.classes[each]: float(row[each]) for each in np.argsort(-row, kind="stable")[:top]}
                yield {"file": file, "class": next(iter(ranked)), "probabilities": ranked}
            else:
                on_error(InputError(f"The model gives NaN for {printable(file)}."))


def _images(predictor: Predictor, paths: Sequence[str], on_error: Callable[[InputError], None]) -> Iterator[Any]:
    for path in paths:
        try:
            files = image_files([path])
        except InputError as error:
            on_error(error)
            continue
        for file in files:
            try:
                yield str(file), predictor.inputs.preprocessing.load(file)
            except InputError as error:
                on_error(error)
