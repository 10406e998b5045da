"""What every task is: the module that a trainer compiles, which holds the model and adds its loss and metrics."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Callable, Collection, ContextManager, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.formats import FLOAT32, Format
from ipu_core.interfaces import Data

from .metrics import ConfiguredMetric, Metric
from .pixels import Pixels


class Batching(NamedTuple):
    """What packing must know ahead."""

    micro_batch: int = 1
    evaluation_batch: int = 1
    epochs: int = 1


class TaskSettings(NamedTuple):
    compute: Format
    mixup_alpha: float
    seed: int
    required: Mapping[str, str]  # For each key of `require` that bounds a score, that score's name without its split.
    metrics: Mapping[str, Callable[..., Any]]  # What builds each of `task.metrics`.
    batching: Batching = Batching()
    by_layer: bool = False  # Whether the model's layers have formats of their own.


class Task(nn.Module, abc.ABC):
    """In training, `forward` gives the micro batch's mean of each metric by name, and trains on "loss".

    Checkpoints hold the names `model` and `pixels`.
    """

    loss: nn.Module | None  # If the task has one, it can begin the last stage of a model that has no head.
    # What our data sources are to give as targets: "class", "labels", "number", "next_token", "masked_token" or
    # "token_class".
    target_kind: str | None = None
    casts_inputs = False  # Whether `forward` hands the model its inputs in the compute format.
    decodes = False  # Whether it has `predictions` and `decode`.
    needs_lightning = False  # Whether its steps are a LightningModule's, which may use their trainer.

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings) -> None:
        super().__init__()
        self.model, self.settings, self.loss = model, settings, None
        self.classes: Sequence[str] = list(data.classes)
        self.pixels = Pixels(data.images()) if data.images() else None
        self.kept_in_evaluation = [module for module in model.modules() if not module.training]
        self.train()  # A model's own `train` may keep more modules in evaluation mode.

    @abc.abstractmethod
    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of `forward` for a training batch."""

    @abc.abstractmethod
    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of `forward` for a validation batch."""

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        """On the host: add to a call's batch what changes by step. Each step has so many micro batches here."""
        return batch

    def evaluation_batch(self, batch: Any, micro_batch: int) -> Any:
        """On the host: a call's batch as `evaluation_inputs` and `sample_scores` take it."""
        return batch

    def training_metrics(self, outputs: Any) -> Mapping[str, Tensor]:
        """On the host: each metric for each micro batch of a call."""
        return outputs

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        """On the host: the columns that a `Scorer` takes, each with an entry for each row of a validation batch."""
        return {name: values.numpy() for name, values in outputs.items()}

    def metrics(self) -> list[Metric]:
        """New ones, for the scores that are no mean over samples."""
        return [ConfiguredMetric(name, build, self.classes) for name, build in self.settings.metrics.items()]

    def derived_scores(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Any that follow from the others."""
        return {}

    def predictions(self, inputs: Any) -> Tensor:
        """For `predict` and `export`, in plain PyTorch: what `decode` takes. Only a task that `decodes` has these."""
        raise NotImplementedError

    def decode(self, predictions: np.ndarray) -> list[dict[str, Any]]:
        """Each sample's answer, in values that JSON can hold."""
        raise NotImplementedError

    def plan_note(self) -> str:
        return ""

    def lightning_module(self, optimizer: Any) -> ContextManager[Any]:
        """The module for Lightning to run, if the task `needs_lightning`."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Task:
        """A module that the model's constructor left in evaluation mode stays in it."""
        super().train(mode)
        for module in self.kept_in_evaluation:
            module.training = False
        return self

    def __call__(self, *inputs: Any) -> Any:
        with self.casting_weights():
            return super().__call__(*inputs)

    def casting_weights(self) -> ContextManager[Any]:
        is_mixed = self.settings.compute != FLOAT32 or self.settings.by_layer
        return _WeightsFollowInputs() if is_mixed else contextlib.nullcontext()

    def prepared(self, batch: Any) -> Any:
        """The batch as a user's code sees it."""
        return batch if self.pixels is None else (self.pixels(batch[0]), batch[1])

    def check_names(self, metrics: Mapping[str, Any], source: str, scoring: bool) -> None:
        if "loss" not in metrics:
            raise InputError(f'{source} must give a value named "loss", but gave {list(metrics)}.')
        for name in metrics:
            if not isinstance(name, str) or name in ("samples", "seconds"):
                raise InputError(f"{source} cannot name a metric {name!r}: the run's summary uses it. Rename it.")
        if scoring:
            self.check_scores(metrics, source)

    def check_scores(self, names: Collection[str], source: str) -> None:
        """`names` are the task's own scores, beside those of `task.metrics`."""
        added = list(self.settings.metrics)
        for name in (name for name in added if name in (*names, "samples", "seconds", "checkpoint")):
            raise InputError(f"task.metrics.{name} has a name that is taken. Give it another.")
        for key, name in self.settings.required.items():
            if name not in (*names, *added) and not name.startswith(tuple(f"{each}_" for each in added)):
                raise InputError(f'{key} needs a metric "{name}", but {source} gave {[*names, *added]}.')


class _WeightsFollowInputs(TorchFunctionMode):
    """Casts each layer's weights to its input's dtype as it is called. The SDK refuses a `Linear` with both."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = backend.with_matching_dtypes(func, args, kwargs or {})
        return func(*args, **kwargs)


def training_on_loss(means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Mark "loss" as the value to train on.

    PopTorch trains on any loss function's result that feeds no other, so the metrics are made to feed this one.
    """
    others = {name: value.detach() for name, value in means.items() if name != "loss"}
    loss = torch.stack([means["loss"], *others.values()])[0]
    return {"loss": backend.poptorch().identity_loss(loss, "none"), **others}
