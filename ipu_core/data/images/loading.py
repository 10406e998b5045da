"""Batches of chosen rows of a split."""

from __future__ import annotations

import contextlib
import math
from random import Random
from typing import TYPE_CHECKING, Any, Generator, Iterator, Tuple

import numpy as np
from PIL import Image

from ipu_core.data.workers import results, worker_count
from ipu_core.interfaces import Draw

from .augmentation import Augmentation
from .decoding import UnusableImage
from .preprocessing import Preprocessing, channels_first

if TYPE_CHECKING:
    from .dataset import Split

Batches = Generator[Tuple[np.ndarray, np.ndarray], None, None]

_ROWS_PER_JOB = 64


def batches(split: Split, rows: np.ndarray, batch_size: int, draw: Draw | None = None) -> Batches:
    """Images (uint8: sample, channel, height, width) and targets for consecutive runs of `rows`.

    The last batch may be short. `draw` turns augmentation on, and with the row it fixes a sample's pixels.
    """
    rows = np.asarray(rows)
    runs = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    if is_plain(split, draw):
        yield from ((split.images[run], split.targets(run)) for run in runs)
        return

    def pieces(run: np.ndarray) -> list[np.ndarray]:
        return np.array_split(run, math.ceil(len(run) / _ROWS_PER_JOB))

    def jobs() -> Iterator[tuple[Any, ...]]:
        augmentation = split.augmentation if draw else Augmentation()
        for piece in (piece for run in runs for piece in pieces(run)):
            seeds = [f"{draw[0]} {draw[1]} {row}" if draw else "" for row in piece]
            yield split.images[piece], seeds, split.preprocessing, augmentation

    two_batches = 2 * math.ceil(batch_size / _ROWS_PER_JOB)
    with contextlib.closing(results(_prepare, jobs(), worker_count(split.workers), two_batches)) as prepared:
        for run in runs:
            yield np.concatenate([next(prepared) for _ in pieces(run)]), split.targets(run)


def is_plain(split: Split, draw: Draw | None) -> bool:
    """Whether a batch is a mere gather from memory, for which `auto` starts no workers."""
    changed = split.preprocessing is not None or (draw is not None and bool(split.augmentation))
    return not changed and split.workers in ("auto", 0)


def _prepare(
    sources: np.ndarray, seeds: list[str], preprocessing: Preprocessing | None, augmentation: Augmentation
) -> np.ndarray:
    if preprocessing is None and not augmentation:
        return sources
    fitting = preprocessing or Preprocessing.keeping(sources)

    def finish(image: Image.Image, seed: str) -> np.ndarray:
        return channels_first(augmentation.apply(image, fitting, Random(seed)) if augmentation else fitting.fit(image))

    def sample(source: Any, seed: str) -> np.ndarray:
        if isinstance(source, str):
            return finish(fitting.decode(source, augmentation.zoom), seed)
        if len(source) == 3:
            return finish(Image.fromarray(source.transpose(1, 2, 0)), seed)
        return np.concatenate([finish(Image.fromarray(channel), seed) for channel in source])

    try:
        return np.stack([sample(source, seed) for source, seed in zip(sources, seeds)])
    except UnusableImage as error:
        raise UnusableImage(
            f"{error} It passed the check before training. data.full_check=true decodes every file first and names "
            "all such, and data.skip_unusable=true leaves them out."
        ) from error
