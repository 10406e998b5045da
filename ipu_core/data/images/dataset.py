"""A labelled image data set, in memory or in files."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any, Collection, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.image_sizes import ImageSize
from ipu_core.interfaces import Data, Draw

from .augmentation import Augmentation
from .loading import Batches, batches, is_plain
from .preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Split:
    images: np.ndarray  # uint8: sample, channel, height, width. Or, in one dimension, the paths of files.
    labels: np.ndarray  # For each sample a class number, a row of flags (one for each class), or a float.
    preprocessing: Preprocessing | None = None  # None hands the images on as they are. Files need one.
    augmentation: Augmentation = Augmentation()
    workers: int | str = "auto"
    contents: np.ndarray | None = None  # A checksum of each file, by which copies are known.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def in_files(self) -> bool:
        return self.images.ndim == 1

    def targets(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The labels as a task takes them."""
        return self.labels[rows].astype(np.int64 if self.labels.dtype.kind in "iu" else np.float32)

    def take(self, rows: np.ndarray) -> Split:
        contents = None if self.contents is None else self.contents[rows]
        return dataclasses.replace(self, images=self.images[rows], labels=self.labels[rows], contents=contents)


@dataclasses.dataclass(frozen=True)
class ImageData(Data):
    """Images stay bytes until they reach the device, which computes (pixel / 255 - mean) / std."""

    train: Split
    val: Split
    classes: Sequence[str]
    mean: float | Sequence[float]  # One number, or one for each channel.
    std: float | Sequence[float]
    source: str  # Where it came from, for the plan.
    notes: Sequence[str] = ()  # More lines for the plan.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)  # For summary.json. It always has a fingerprint.
    test: Split | None = None
    target_kind: str = "class"  # Or "labels" or "number".

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if np.shape(values) not in ((), (self.channels,)):
                raise InputError(
                    f"data.{name} has {np.size(values)} values, but the images have {self.channels} "
                    f"channel{'s' * (self.channels > 1)}. Give one number, or one for each channel."
                )
        if "fingerprint" not in self.record:
            found = fingerprint(self.classes, self.train.images, self.train.labels, self.val.images, self.val.labels)
            object.__setattr__(self, "record", {**self.record, "fingerprint": found})

    @property
    def preprocessing(self) -> Preprocessing:
        return self.train.preprocessing or Preprocessing.keeping(self.train.images)

    @property
    def channels(self) -> int:
        return self.preprocessing.channels

    @property
    def image_size(self) -> ImageSize:
        return self.preprocessing.image_size

    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Batches:
        return batches(getattr(self, split), rows, size, draw)

    def example(self, split: str) -> Any:
        """Blank, since a dry run has no samples."""
        shape = (1, len(self.classes)) if self.target_kind == "labels" else (1,)
        target = np.zeros(shape, np.int64 if self.target_kind == "class" else np.float32)
        return np.zeros((1, *self.preprocessing.shape), np.uint8), target

    def targets(self, split: str) -> np.ndarray:
        return getattr(self, split).targets()

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        """These replace any that the config sets."""
        outputs = 1 if self.target_kind == "number" else len(self.classes)
        return {"channels": self.channels, "image_size": self.image_size, "classes": outputs}

    def describe(self) -> dict[str, Any]:
        pixels = {name: np.asarray(getattr(self, name)).tolist() for name in ("mean", "std")}
        return {"data": self.record, "preprocessing": {**self.preprocessing.to_json(), **pixels}}

    def plan_notes(self) -> Sequence[str]:
        return self.notes

    def images(self) -> ImageData:
        return self

    def loading_ahead(self, draw: Draw) -> ImageData | None:
        if is_plain(self.train, draw):
            return None
        return dataclasses.replace(self, train=dataclasses.replace(self.train, workers=self.train.workers or 1))


def fingerprint(classes: Sequence[str], *arrays: np.ndarray) -> str:
    """It is to notice accidents, so a CRC will do, at several times the speed of a hash."""
    checksum = zlib.crc32(ascii([list(classes), [np.shape(array) for array in arrays]]).encode())
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
    return f"{checksum:08x}"
