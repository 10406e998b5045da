"""A user's own task: `task(model, batch)` gives the loss and any metrics, by name, for each sample."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import Task, TaskSettings, training_on_loss


class UserTask(Task):
    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, task: Any, source: str) -> None:
        super().__init__(model, data, settings)
        self.task, self._source = task, source
        if not callable(self.task):
            raise InputError(f"{self._source} needs a __call__(self, model, batch).")
        if isinstance(self.task, nn.Module) and list(self.task.parameters()):
            raise InputError(f"{self._source} has parameters, but only the model's are trained and saved.")

    def forward(self, batch: Any, training: bool) -> dict[str, Tensor]:
        values = self.task(self.model, self.prepared(batch))
        if not isinstance(values, Mapping):
            values = {"loss": values}
        self.check_names(values, self._source, scoring=True)
        rows = len(tree_flatten(batch)[0][0])
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.shape != (rows,):
                found = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(
                    f"{self._source} must give a value for each sample, of shape ({rows},), but its {name} is {found}. "
                    'Use reduction="none", and average over all but the first dimension.'
                )
        if training:
            return training_on_loss({name: value.float().mean() for name, value in values.items()})
        return {name: value.float() for name, value in values.items()}

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch, True

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch, False
