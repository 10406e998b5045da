"""A user's own `torch.utils.data.Dataset`s."""

from __future__ import annotations

import random
from typing import Any, Collection, Generator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, default_collate
from tqdm import tqdm

from ipu_core.config import InputError
from ipu_core.image_sizes import simplest
from ipu_core.interfaces import Data, Draw

_QUIET_SECONDS = 2


class UserSplit:
    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, f"__{m}__") for m in ("len", "getitem")):
            raise InputError(
                f"The {name} data must have __len__ and __getitem__, by which a run orders and counts its samples, "
                f"but is a {type(dataset).__name__}."
            )
        if not len(dataset):
            raise InputError(f"The {name} data has no samples.")
        self.dataset = dataset
        self.name = name
        self.class_count: int | None = None  # A classifier sets it, to have the labels checked.
        self._stacks_lists = False
        self.first = self._batch_of_one(0, draw=None)
        self._layout = _layout(self.first)

    def __len__(self) -> int:
        return len(self.dataset)

    def stack_lists_of_numbers(self) -> None:
        """For samples of (dict, label): a list in the dict, such as a tokeniser's ids, becomes one tensor."""
        if not self._stacks_lists and isinstance(self.first, tuple) and isinstance(self.first[0], dict):
            self._stacks_lists = True
            self.first = self._batch_of_one(0, draw=None)
            self._layout = _layout(self.first)

    def sample(self, row: int, draw: Draw | None) -> Any:
        """With a leading dimension of 1. Whatever is random in it follows from `draw` and `row`."""
        sample = self._batch_of_one(row, draw)
        if _layout(sample) != self._layout:
            raise InputError(
                f"Sample {row} of the {self.name} data is {_layout(sample)}, but sample 0 is {self._layout}. "
                "An IPU compiles for one shape and type, so pad or crop in __getitem__."
            )
        if self.class_count is not None and not 0 <= int(sample[1]) < self.class_count:
            raise InputError(
                f"Sample {row} of the {self.name} data has the label {int(sample[1])}, but the classes are 0 to "
                f"{self.class_count - 1}."
            )
        return sample

    def _batch_of_one(self, row: int, draw: Draw | None) -> Any:
        _seed_generators([row, 0] if draw is None else [row, 1, *draw])
        sample = self.dataset[row]
        try:
            if self._stacks_lists:
                inputs = {key: np.array(each) if isinstance(each, list) else each for key, each in sample[0].items()}
                sample = (inputs, *sample[1:])
            return _tensors_only(default_collate([sample]))
        except TypeError as error:
            raise InputError(
                f"Sample {row} of the {self.name} data holds more than tensors, arrays and numbers, which are all "
                f"that an IPU takes: {error}"
            ) from error


class UserData(Data):
    """Samples reach the task as they are."""

    def __init__(self, train: Any, val: Any, source: str, test: Any = None) -> None:
        self.train, self.val = UserSplit(train, "training"), UserSplit(val, "validation")
        self.test = None if test is None else UserSplit(test, "test")
        self._scored = [each for each in (self.val, self.test) if each is not None]
        self.source = source
        self.classes = _class_names(train)
        for split in self._scored:
            classes = _class_names(split.dataset) or self.classes
            if classes != self.classes:
                raise InputError(f"The training data's classes are {self.classes}, but the {split.name}'s {classes}.")

    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Generator[Any, None, None]:
        samples = getattr(self, split)
        for start in range(0, len(rows), size):
            yield _join(samples.first, [samples.sample(row, draw) for row in rows[start : start + size].tolist()])

    def example(self, split: str) -> Any:
        return getattr(self, split).first

    def expect_labels(self, count: int | None) -> None:
        for split in (self.train, *self._scored):
            split.stack_lists_of_numbers()
            split.class_count = count

    def check(self) -> None:
        for split in self._scored:
            for row in tqdm(range(len(split)), f"Checking the {split.name} data", delay=_QUIET_SECONDS, leave=False):
                split.sample(row, draw=None)

    def target_scale(self) -> tuple[float, float]:
        """A user's targets stay as they are, so that the model's outputs are in their units."""
        return 0.0, 1.0

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        known: dict[str, Any] = {"classes": len(self.classes)} if self.classes else {}
        inputs = self.train.first[0] if isinstance(self.train.first, tuple) else None
        is_image = isinstance(inputs, Tensor) and inputs.dim() == 4
        if inputs is not None and is_image and inputs.is_floating_point():
            known.update(channels=inputs.shape[1], image_size=simplest(inputs.shape[2:]))
        known.update(_stated(self.train.dataset, "model_arguments") or {})
        return {name: value for name, value in known.items() if name not in configured}


def _stated(dataset: Any, name: str) -> Any:
    """What `random_split` gives hides the attributes of the whole."""
    while isinstance(dataset, Subset) and not hasattr(dataset, name):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def _class_names(dataset: Any) -> list[str]:
    classes = _stated(dataset, "classes")
    names = () if classes is None else range(classes) if isinstance(classes, (int, np.integer)) else classes
    return [str(name) for name in names]


def _seed_generators(key: Sequence[int]) -> None:
    np.random.seed(key)
    for_torch, for_python = np.random.randint(2**62, size=2, dtype=np.int64).tolist()
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)


def _rebuilt(like: Any, children: Any) -> Any:
    return type(like)(*children) if hasattr(like, "_fields") else tuple(children)


def _tensors_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _tensors_only(child) for name, child in value.items()}
    if isinstance(value, (list, tuple)):
        return _rebuilt(value, map(_tensors_only, value))
    if not isinstance(value, Tensor):
        raise TypeError(f"found {type(value).__name__}")
    return value.float() if value.dtype == torch.float64 else value  # An IPU has no float64.


def _layout(sample: Any) -> Any:
    if isinstance(sample, dict):
        return {name: _layout(child) for name, child in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_layout, sample))
    return f"{str(sample.dtype).partition('.')[2]}{list(sample.shape[1:])}"


def _join(like: Any, samples: Sequence[Any]) -> Any:
    """In the order of `like`, since a sample may list a dict's keys in its own."""
    if isinstance(like, dict):
        return {name: _join(child, [sample[name] for sample in samples]) for name, child in like.items()}
    if isinstance(like, tuple):
        return _rebuilt(like, map(_join, like, zip(*samples)))
    return torch.cat(list(samples))
