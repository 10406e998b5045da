"""A run's model, apart from its trainer and its data."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.assembly.components import build_data
from ipu_core.assembly.network import build_network
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import IMAGE_TARGETS, PREPROCESSING, SYNTHETIC
from ipu_core.config.schema import CLASSIFICATION
from ipu_core.data import ImageData, Preprocessing, Split
from ipu_core.runs.folder import SUMMARY
from ipu_core.runs.saved import SavedRun
from ipu_core.runs.tensor_files import read_tensors
from ipu_core.tasks.pixels import Pixels

_FASHION_SIZE = 28

_log = logging.getLogger(__name__)


def load_weights(run: SavedRun, checkpoint: str | None) -> tuple[dict[str, Tensor], Path]:
    file, source = run.weights(checkpoint)
    return read_tensors(file), source


def class_names(run: SavedRun) -> list[str]:
    classes = run.summary.get("classes")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise InputError(f"{run.path / SUMMARY} does not name the classes. `ipu-core resume` writes it anew.")
    return classes


def trained_inputs(run: SavedRun, config: Config) -> ImageData | None:
    """The run's classes, preprocessing and normalisation, with no samples. None if a user's Dataset made its inputs."""
    classes, saved = class_names(run), run.summary.get("preprocessing")
    if saved is None and config.data.target not in IMAGE_TARGETS:
        return None
    saved = _implied_preprocessing(config) if saved is None else saved
    preprocessing, rules = Preprocessing.from_json(saved), IMAGE_TARGETS[SYNTHETIC]
    if not classes or not all(rules[name].accepts(saved.get(name)) for name in ("mean", "std")):
        raise InputError(f"The classes, mean or std in {run.path / SUMMARY} are damaged.")
    empty = Split(np.empty(0, object), np.empty(0, np.int64), preprocessing)
    return ImageData(empty, empty, classes, saved["mean"], saved["std"], str(run.path))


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


class Predictor(nn.Module):
    """From images as bytes to each class's probability: plain PyTorch in float32, whatever the run's precision."""

    def __init__(self, run: SavedRun, config: Config, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        inputs = trained_inputs(run, config)
        if config.task.target != CLASSIFICATION:
            raise InputError(f"The run's task is {config.task.target}, so we cannot take its outputs for classes.")
        if inputs is None:
            raise InputError(
                f"The run's inputs were prepared by {config.data.target}, so we cannot turn an image into one. "
                "Load model.safetensors into the model from your own code."
            )
        backend.select("cpu")
        self.inputs = inputs
        self.pixels = Pixels(inputs)
        self.model = build_network(config.model, config.seed, inputs, weights).model.float()
        self.eval().requires_grad_(False)
        self._check(config.model.target)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.pixels(images)).softmax(dim=1)

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self(torch.from_numpy(images)).numpy()

    def noise(self, count: int) -> np.ndarray:
        """Images to try the model on."""
        shape = (count, *self.inputs.preprocessing.shape)
        return np.random.RandomState(count).randint(256, size=shape, dtype=np.uint8)

    def _check(self, name: str) -> None:
        wanted = (2, len(self.inputs.classes))
        try:
            logits = self.model(self.pixels(torch.from_numpy(self.noise(2))))
        except (NotImplementedError, TypeError) as error:
            raise InputError(f"{name} needs a forward that takes images and gives logits: {error}") from error
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            raise InputError(f"{name} needs a forward that gives logits of shape (batch, {wanted[1]}).")
        if logits.isnan().any():
            raise InputError("These weights give NaN, as a diverged run's do. Try --checkpoint best.")
