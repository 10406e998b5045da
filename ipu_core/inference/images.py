"""The inputs of a run on images: bytes, which the task normalises."""

from __future__ import annotations

import functools
import itertools
import json
import logging
from typing import Any, Collection, Iterator, Sequence

import numpy as np
from torch import Tensor, nn

from ipu_core.assembly.components import build_data
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import IMAGE_TARGETS, PREPROCESSING, SYNTHETIC
from ipu_core.config.printing import printable
from ipu_core.data import ImageData, Preprocessing, Split, image_files
from ipu_core.runs.folder import SUMMARY

from .image_scoring import scored_images
from .inputs import Batch, Inputs, OnError, Request, ScoredData, class_names

_FASHION_SIZE = 28
_LARGEST_BATCH = 64
_BATCH_PIXELS = 2**19

_log = logging.getLogger(__name__)


class ImageInputs(Inputs):
    noun = "images"

    @functools.cached_property
    def data(self) -> ImageData:
        run, rules = self.run, IMAGE_TARGETS[SYNTHETIC]
        classes, saved, kind = class_names(run), run.summary.get("preprocessing"), run.summary.get("target_kind")
        saved = _implied_preprocessing(self.config) if saved is None else saved
        preprocessing = Preprocessing.from_json(saved)
        if not (classes or kind == "number") or not all(rules[x].accepts(saved.get(x)) for x in ("mean", "std")):
            raise InputError(f"The classes, mean or std in {run.path / SUMMARY} are damaged.")
        empty = Split(np.empty(0, object), np.empty(0, np.int64), preprocessing)
        return ImageData(empty, empty, classes, saved["mean"], saved["std"], str(run.path), target_kind=kind or "class")

    def noise(self, count: int) -> dict[str, np.ndarray]:
        shape = (count, *self.data.preprocessing.shape)
        return {"images": np.random.RandomState(count).randint(256, size=shape, dtype=np.uint8)}

    def encoder(self) -> nn.Module:
        return _AsTheyAre()

    def read(self, request: Request, on_error: OnError) -> Iterator[Batch]:
        if self.data.channels not in (1, 3):
            raise InputError(f"Image files give 1 or 3 channels, but the model takes {self.data.channels}.")
        _, height, width = self.data.preprocessing.shape
        size = min(max(_BATCH_PIXELS // (height * width), 1), _LARGEST_BATCH)
        images = self._images(request.paths, on_error)
        return map(_batch, iter(lambda: list(itertools.islice(images, size)), []))

    def metadata(self) -> dict[str, str]:
        data = self.data
        (_, height, width), shorter = data.preprocessing.shape, data.preprocessing.eval_resize
        size = f"{height} x {width}" if height == width else f"{height} rows x {width} columns"
        covering = "" if height == width else " (or more, if the cut would not fit)"
        fitting = (
            f"resize the shorter side to {shorter}{covering} and cut out the central {size}"
            if shorter
            else f"resize the whole picture to {size}"
        )
        colours = {1: "grey", 3: "RGB"}.get(data.channels, f"{data.channels} channels")
        return {
            "preprocessing": json.dumps(data.preprocessing.to_json()),
            "normalization_in_graph": json.dumps({"mean": data.mean, "std": data.std}),
            "instructions": (
                f"Turn the picture upright, lay any transparency over the grey level {data.preprocessing.background}, "
                f"convert it to {colours}, and {fitting} (bilinear, with antialiasing). Give uint8 of shape "
                "(batch, channel, height, width). The graph normalises it."
            ),
        }

    def scored(self, config: Config, keys: Collection[str], is_chosen: bool, split: str) -> ScoredData:
        return scored_images(self.run, self.config, self.data, config, set(keys), is_chosen, split)

    def _images(self, paths: Sequence[str], on_error: OnError) -> Iterator[tuple[str, np.ndarray]]:
        for path in paths:
            try:
                files = image_files([path])
            except InputError as error:
                on_error(error)
                continue
            for file in files:
                try:
                    yield str(file), self.data.preprocessing.load(file)
                except InputError as error:
                    on_error(error)


class _AsTheyAre(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images


def _batch(images: Sequence[tuple[str, np.ndarray]]) -> Batch:
    files, pixels = zip(*images)
    return Batch([{"file": file} for file in files], {"images": np.stack(pixels)}, lambda row: printable(files[row]))


def _implied_preprocessing(config: Config) -> dict[str, Any]:
    """The first release saved none, and had only Fashion-MNIST and synthetic data."""
    arguments = config.data.arguments
    size = _FASHION_SIZE
    if arguments.get("root"):
        try:
            size = build_data(config).images().image_size
        except InputError:
            _log.warning(f"Warning: the run records no image size, and its data is gone. Taking it to be {size}.")
    stated = {name: arguments[name] for name in (*PREPROCESSING, "mean", "std") if arguments.get(name) is not None}
    return {**Preprocessing(1, size).to_json(), **stated}
