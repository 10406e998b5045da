"""What the tasks on samples of (input, target) share."""

from __future__ import annotations

import abc
import inspect
import types
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ipu_core.config import InputError
from ipu_core.interfaces import Data
from ipu_core.models.hf.heads import is_ours

from .base import Task, TaskSettings, training_on_loss
from .metrics import MOST_RANKED, ConfiguredMetric
from .packing import Packing, also_on_shapes
from .scores import PREDICTIONS, TARGETS, weight_of
from .weights import micro_batch_scales, row_count, row_weights
from .whole_texts import packed_texts, text_count, text_outputs


class Supervised(Task):
    """Gives the model's outputs or, with targets, the micro batch's metrics, in float32.

    A subclass may replace `losses` and `decode`, which then hold in training, validation and prediction alike.
    """

    loss: nn.Module
    decodes = True
    name: str  # Its option in conf/task.
    scores: tuple[str, ...]  # The names of its own.
    ranked_scores: tuple[str, ...] = ()  # Those among them that need every probability at once.
    is_weighted = False  # Whether `target_weights` gives anything but ones.

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, columns: int) -> None:
        """`columns` is the number of the model's outputs, or 0 if any number will do."""
        super().__init__(model, data, settings)
        self.loss = nn.Identity()  # Marks where the loss begins.
        self.casts_inputs = self.pixels is not None
        # Tracing may settle it. As a plain attribute, that would draw the warning about frozen values.
        self._sizes = types.SimpleNamespace(columns=columns)
        self.packing = Packing(model, data, settings)
        self._reads_text = data.texts() is not None or is_ours(model)
        self._largest_split = max(len(data.val), len(data.test or ()))

    @property
    def columns(self) -> int:
        return self._sizes.columns

    @columns.setter
    def columns(self, count: int) -> None:
        self._sizes.columns = count

    @abc.abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each sample's loss, times its `target_weights`. It runs on the device, and on the host in float64."""

    @abc.abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """From the model's outputs to probabilities, or to values in the target's units."""

    @abc.abstractmethod
    def example_targets(self, count: int) -> Tensor:
        """Valid ones, of several values, to try `task.metrics` on."""

    def target_weights(self, targets: Tensor) -> Tensor:
        """On the host: each sample's weight."""
        return torch.ones(len(targets))

    def unweighted_values(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Other metrics to show in training, with a value for each sample."""
        return {}

    def forward(self, inputs: Any, targets: Tensor | None = None, extras: Mapping[str, Tensor] | None = None) -> Any:
        outputs = self.outputs(inputs, (extras or {}).get("mixup"))
        return outputs if targets is None else self.means(self.loss(outputs), targets, extras or {})

    def outputs(self, inputs: Any, mixup: Tensor | None = None) -> Tensor:
        if self.pixels is not None:
            inputs = self.pixels(inputs)
        if mixup is not None:
            inputs = mixup * inputs + (1 - mixup) * inputs.roll(1, 0)
        if self._reads_text and isinstance(inputs, Mapping) and "input_ids" in inputs:
            outputs, rows = text_outputs(self.model, inputs), text_count(inputs)
        else:
            outputs, rows = _called(self.model, tree_map(self._in_compute_dtype, inputs)), row_count(inputs)
        if isinstance(outputs, Tensor) and outputs.dim() == 1 and self.columns == 1:
            outputs = outputs[:, None]
        self._check_outputs(outputs, rows)
        return outputs.float()

    def means(self, outputs: Tensor, targets: Tensor, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mixup, values = extras.get("mixup"), self._values(outputs, targets)
        if mixup is not None:
            others = self._values(outputs, targets.roll(1, 0))
            values = {name: mixup * values[name] + (1 - mixup) * others[name] for name in values}
        means = {name: value.mean() for name, value in values.items()}
        if self.is_weighted:
            means["loss"] = means["loss"] * extras["scale"].reshape(())
        return training_on_loss(means)

    def predictions(self, inputs: Any) -> Tensor:
        return self.activation(self.outputs(inputs))

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return tuple(batch)

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return (batch[0],)

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        extras = self.extras(batch, steps, micro_batches)
        batch = self._packed(batch, row_count(batch) // (len(steps) * micro_batches), training=True)
        return (*batch, extras) if extras else batch

    def evaluation_batch(self, batch: Any, micro_batch: int) -> Any:
        return self._packed(batch, micro_batch, training=False)

    def extras(self, batch: Any, steps: range, micro_batches: int) -> dict[str, Tensor]:
        """On the host: what `forward` needs beside the samples, with a value for each micro batch."""
        if not self.is_weighted:
            return {}
        weights = row_weights(self.target_weights, batch[1], f"task={self.name}")
        return {"scale": micro_batch_scales(weights, len(steps), micro_batches)}

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self.host_columns(outputs.double(), batch[1]).items()}

    def host_columns(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        exact = targets.double() if targets.is_floating_point() else targets
        columns = {**self._values(outputs, exact), PREDICTIONS: self.activation(outputs), TARGETS: exact}
        return {**columns, weight_of("loss"): self.target_weights(targets)} if self.is_weighted else columns

    def can_rank(self) -> bool:
        return self._largest_split * self.columns <= MOST_RANKED

    def plan_note(self) -> str:
        unranked = (
            f"no {' or '.join(self.ranked_scores)}: that would mean keeping {self._largest_split:,} x {self.columns:,} "
            f"probabilities, and the limit is {MOST_RANKED:,}"
        )
        is_unranked = self.ranked_scores and not self.can_rank()
        return "; ".join(filter(None, [self.packing.note(), unranked if is_unranked else ""]))

    def check_settings(self) -> None:
        """Refuse now what would otherwise fail only after an epoch. Call it once `columns` is known."""
        self.check_scores(
            [x for x in self.scores if self.can_rank() or x not in self.ranked_scores], f"task={self.name}"
        )
        for name, build in self.settings.metrics.items():
            metric, targets = ConfiguredMetric(name, build, self.classes), self.example_targets(64)
            outputs = torch.rand(len(targets), self.columns, generator=torch.Generator(), dtype=torch.float64)
            columns = self.host_columns(outputs, targets)
            metric.update(columns[PREDICTIONS], columns[TARGETS])
            metric.compute()

    def _packed(self, batch: Any, micro_batch: int, training: bool) -> Any:
        shape = self.packing.shape(micro_batch, training)
        if shape is None:
            return batch
        return also_on_shapes(lambda x: packed_texts(self.model, self.packing, x, micro_batch, shape), batch[0]), batch[
            1
        ]

    def _values(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": self.losses(outputs, targets), **self.unweighted_values(outputs, targets)}

    def _in_compute_dtype(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.settings.compute.dtype(torch)) if inputs.is_floating_point() else inputs

    def _check_outputs(self, outputs: Any, rows: int) -> None:
        is_table = isinstance(outputs, Tensor) and outputs.dim() == 2
        if not is_table or outputs.shape != (rows, self.columns or outputs.shape[1]):
            found = f"tensor of shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
            kind = "outputs" if self.target_kind == "number" else "logits"
            raise InputError(
                f"The model must give {kind} of shape ({rows}, {self.columns or 'classes'}), but gave a {found}."
            )


def example_target(data: Data, split: str) -> Tensor | None:
    """That of a batch of one, or None if its samples are not pairs of (input, target)."""
    sample = tree_map(torch.as_tensor, data.example(split))
    return sample[1] if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Tensor) else None


def _called(model: nn.Module, inputs: Any) -> Any:
    """A dict or tuple is spread over `forward`'s arguments if it fits them, and is otherwise the one argument."""
    args, kwargs = (
        ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple) else (inputs,), {})
    )
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        args, kwargs = (inputs,), {}
    outputs = model(*args, **kwargs)
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs
