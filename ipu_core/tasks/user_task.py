"""A user's own task: `task(model, batch)` gives the loss and any metrics, by name, for each sample."""

from __future__ import annotations

import inspect
from typing import Any, Mapping

from torch import Tensor, nn

from ipu_core.assembly.components import Data, build, check_arguments, factory_of
from ipu_core.config import Config, InputError

from .base import Objective, training_on_loss


class OwnTask(Objective):
    def __init__(self, model: nn.Module, data: Data, config: Config) -> None:
        super().__init__(model, data, config)
        self._source = f"task._target_={config.task.target}"
        self.task: Any = factory_of(config.task)
        if inspect.isclass(self.task.func):
            self.task = build(config.task)
        else:
            check_arguments(config.task, self.task, "model", "batch")
        if not callable(self.task):
            raise InputError(f"{self._source} needs a __call__(self, model, batch).")
        if isinstance(self.task, nn.Module) and list(self.task.parameters()):
            raise InputError(f"{self._source} has parameters, but only the model's are trained and saved.")

    def forward(self, batch: Any, training: bool) -> dict[str, Tensor]:
        values = self.task(self.model, self.prepared(batch))
        if not isinstance(values, Mapping):
            values = {"loss": values}
        self.check_names(values, self._source, scoring=True)
        rows = _rows(batch)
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


def _rows(batch: Any) -> int:
    while not isinstance(batch, Tensor):
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch)
