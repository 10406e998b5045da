"""A user's own task: `task(model, batch)` gives the loss and any metrics, by name, for each sample."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import Task, TaskSettings, training_on_loss
from .scores import PREDICTIONS, TARGETS
from .user_steps import StepExtras
from .weights import row_count

_FOR_METRICS = {"predictions": PREDICTIONS, "targets": TARGETS}


class UserTask(Task):
    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, task: Any, source: str) -> None:
        super().__init__(model, data, settings)
        self.task, self._source = task, source
        if data.texts() and data.texts().packing is True:
            raise InputError(f"data.packing=true is for our own tasks. {source} is given a row for each text.")
        if not callable(self.task):
            raise InputError(f"{self._source} needs a __call__(self, model, batch).")
        if isinstance(self.task, nn.Module) and list(self.task.parameters()):
            raise InputError(f"{self._source} has parameters, but only the model's are trained and saved.")
        owner = getattr(task, "func", task)  # A function comes bound to the config's arguments.
        self._function = task.forward if isinstance(task, nn.Module) else task
        self._extras = StepExtras(owner, self._function, self.prepared, source)
        self._decode = getattr(owner, "decode", None)
        self.decodes = callable(self._decode)
        self.metrics()  # Builds them, so that a fault shows now.

    def forward(self, batch: Any, training: bool) -> dict[str, Tensor]:
        if not training:
            values, for_metrics = self._values(batch, {})
            return {**{name: value.float() for name, value in values.items()}, **for_metrics}
        batch, extras = self._extras.detach(batch)
        with self._extras.counts.watching(batch, self.model):
            values, _ = self._values(batch, extras)
        return training_on_loss({name: self._extras.mean(value.float(), extras) for name, value in values.items()})

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch, True

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch, False

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        return self._extras.attach(batch, steps, micro_batches)

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        columns = super().sample_scores(outputs, batch)
        for_metrics = {key: columns.pop(name) for name, key in _FOR_METRICS.items() if self.settings.metrics}
        return {**self._extras.weighted(columns, batch), **for_metrics}

    def predictions(self, inputs: Any) -> Tensor:
        outputs = self.model(inputs if self.pixels is None else self.pixels(inputs))
        if not isinstance(outputs, Tensor):
            raise InputError(f"{self._source}.decode takes one tensor, but the model gave a {type(outputs).__name__}.")
        return outputs

    def decode(self, predictions: np.ndarray) -> list[dict[str, Any]]:
        decode: Any = self._decode
        answers = [_plain(each) for each in decode(torch.from_numpy(predictions))]
        if len(answers) != len(predictions):
            raise InputError(f"{self._source}.decode gave {len(answers)} answers for {len(predictions)} samples.")
        return [each if isinstance(each, dict) else {"value": each} for each in answers]

    def _values(self, batch: Any, extras: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the values to average, and what `task.metrics` are given."""
        given = self.task(self.model, self.prepared(batch), **self._extras.arguments(self._function, extras))
        values, rows = dict(given) if isinstance(given, Mapping) else {"loss": given}, row_count(batch)
        has_both = set(_FOR_METRICS) <= set(values)
        for_metrics = {name: values.pop(name) for name in _FOR_METRICS if has_both}
        self.check_names(values, self._source, scoring=True)
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.shape != (rows,):
                found = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(
                    f"{self._source} must give a value for each sample, of shape ({rows},), but its {name} is {found}. "
                    'Use reduction="none", and average over all but the first dimension.'
                )
        if not self.settings.metrics:
            return values, {}
        if not has_both or any(not isinstance(x, Tensor) or x.shape[:1] != (rows,) for x in for_metrics.values()):
            raise InputError(
                f'task.metrics needs {self._source} to give "predictions" and "targets", each a tensor of {rows} rows.'
            )
        return values, {name: x.float() if x.is_floating_point() else x for name, x in for_metrics.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
