"""A run's model, apart from its trainer and its data."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.assembly.assemble import predicting_task
from ipu_core.assembly.network import build_network
from ipu_core.config import Config, InputError
from ipu_core.runs.saved import SavedRun
from ipu_core.runs.tensor_files import read_tensors

from .inputs import with_fitted
from .kinds import inputs_of

PROBABILITIES = "probabilities"


def load_weights(run: SavedRun, checkpoint: str | None) -> tuple[dict[str, Tensor], Path]:
    file, source = run.weights(checkpoint)
    return read_tensors(file), source


class Predictor(nn.Module):
    """From the arrays of its `inputs` to its task's predictions: plain PyTorch, always in float32."""

    def __init__(self, run: SavedRun, config: Config, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.inputs = inputs_of(run, config)
        example = self.inputs.noise(2)
        self.input_names = list(example)
        backend.select("cpu")
        data = with_fitted(self.inputs.data, run)
        self.encoder = self.inputs.encoder()
        self.task = predicting_task(
            build_network(config.model, config.seed, data, weights, config=config).model.float(), data, config
        )
        if self.task.target_kind == "next_token":
            raise InputError(
                "A language model gives no single prediction for a text. "
                "Use `ipu-core generate`, or `export --format hf`."
            )
        if self.task.target_kind == "masked_token":
            raise InputError("A masked language model is for fine-tuning. Write it with `ipu-core export --format hf`.")
        if not self.task.decodes:
            raise InputError(
                f"The run's task, {config.task.target}, does not say what the model's outputs mean. Give it a "
                "`decode(outputs)`, or extend one of our tasks."
            )
        kind = self.task.target_kind
        self.output_name = "outputs" if kind is None else "values" if kind == "number" else PROBABILITIES
        self.eval().requires_grad_(False)
        self._check(example, config.model.target)

    def forward(self, arrays: Sequence[Tensor]) -> Tensor:
        return self.task.predictions(self.encoder(**dict(zip(self.input_names, arrays))))

    def as_tensors(self, arrays: Mapping[str, np.ndarray]) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(arrays[name]) for name in self.input_names)

    def predictions(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        with torch.no_grad():
            return self(self.as_tensors(arrays)).numpy()

    def _check(self, example: Mapping[str, np.ndarray], model: str) -> None:
        try:
            predictions = self.predictions(example)
        except (NotImplementedError, TypeError) as error:
            wanted = "logits" if self.output_name == PROBABILITIES else "outputs"
            raise InputError(
                f"{model} needs a forward that takes {self.inputs.noun} and gives {wanted}: {error}"
            ) from error
        if np.isnan(predictions).any():
            raise InputError("These weights give NaN, as a diverged run's do. Try --checkpoint best.")
