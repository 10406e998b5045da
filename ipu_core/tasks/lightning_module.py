"""A user's whole LightningModule, whose steps are the task."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import sys
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core.config import Config, InputError
from ipu_core.config.schema import CLASSIFICATION, LIGHTNING, OWN_OPTIMIZER
from ipu_core.interfaces import Data

from .base import Task, TaskSettings, training_on_loss
from .traced_state import TracedState
from .user_steps import StepExtras

_STEPS = ("training_step", "validation_step")
_METRIC = "metric:"  # Marks our additions to a step's outputs.
_SPLIT_IN_NAME = re.compile(r"^(train|training|val|valid|validation)[_/]|[_/](train|val)$")

_log = logging.getLogger(__name__)


def defines(model: nn.Module, hook: str) -> bool:
    """Whether the model is a LightningModule with its own version of the hook."""
    packages = [sys.modules.get(name) for name in ("pytorch_lightning", "lightning.pytorch")]
    bases = [package.LightningModule for package in packages if package]
    return any(isinstance(model, base) and getattr(type(model), hook) is not getattr(base, hook) for base in bases)


def runs_its_own_steps(model: nn.Module, data: Data, config: Config) -> bool:
    """Raises InputError for steps that cannot run, unless the module is also a plain image classifier."""
    if not defines(model, "training_step"):
        return False
    takes_sizes = {"channels", "image_size", "classes"} <= set(inspect.signature(type(model)).parameters)
    is_classifier = takes_sizes and data.images() and defines(model, "forward")
    problems = list(_problems(model, config))
    if problems and is_classifier and config.optimizer.target != OWN_OPTIMIZER:
        _log.warning(
            f"Warning: only the `forward` of {config.model.target} is used, with the run's own task and optimiser. "
            f"Its steps do not run, since it is a LightningModule{problems[0]}"
        )
        return False
    if problems:
        raise InputError(*(f"{config.model.target} is a LightningModule{each}" for each in problems))
    return True


class LightningSteps(Task):
    needs_lightning = True
    evaluation_rows = 1  # A step gives means over its batch, so only this keeps padding out of the scores.

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, source: str) -> None:
        model.training = True  # Lightning reads the top module's flag to tell training from validation.
        super().__init__(model, data, settings)
        self._source = source
        self._traced = TracedState(model, self._source)
        self._extras = StepExtras(model, model.training_step, self.prepared, source)  # type: ignore[arg-type]
        _log.warning(
            f"Warning: {self._source}.validation_step sees one sample at a time, and its values are averaged. "
            "So one that is not a mean over samples, such as RMSE, F1 or a contrastive loss, will be wrong."
        )

    def forward(self, step: str, batch: Any) -> dict[str, Any]:
        """For the planner. In a run, Lightning calls the steps of `lightning_module`."""
        return self.step(step, batch, torch.zeros(1, dtype=torch.int64))

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return "training_step", batch

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return "validation_step", batch

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        return self._extras.attach(batch, steps, micro_batches)

    def training_metrics(self, outputs: Any) -> Mapping[str, Tensor]:
        return {name[len(_METRIC) :]: value for name, value in outputs.items() if name.startswith(_METRIC)}

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        return self._extras.weighted(super().sample_scores(self.training_metrics(outputs), batch), batch)

    @contextlib.contextmanager
    def lightning_module(self, optimizer: Any) -> Iterator[Any]:
        """The user's module itself, so that all its hooks run, with the run's optimiser and with reporting steps."""

        def training_step(batch: Any, batch_idx: Any) -> dict[str, Any]:
            return self.step("training_step", batch, batch_idx)

        def validation_step(batch: Any, batch_idx: Any) -> dict[str, Any]:
            return self.step("validation_step", batch, batch_idx)

        def configure_optimizers() -> Any:
            return optimizer

        def on_train_batch_start(batch: Any, batch_idx: int) -> Any:
            answer = own.on_train_batch_start(self.model, self._extras.detach(batch)[0], batch_idx)
            self._traced.check_unchanged()
            return answer

        def on_train_batch_end(outputs: Any, batch: Any, batch_idx: int) -> None:
            own.on_train_batch_end(self.model, outputs, self._extras.detach(batch)[0], batch_idx)

        own: Any = type(self.model)
        hooks = (configure_optimizers, on_train_batch_start, on_train_batch_end)
        with _replacing(self.model, training_step, validation_step, *hooks):
            yield self.model

    def step(self, step: str, batch: Any, batch_idx: Any) -> dict[str, Any]:
        source, logged = f"{self._source}.{step}", {}

        # An IPU runs a step's Python only once, so what it logs has to become an output.
        def log(name: str, value: Any, *args: Any, reduce_fx: Any = "mean", **kwargs: Any) -> None:
            if not _is_number(value) or reduce_fx != "mean":
                raise InputError(f"{source} logs {name}, but a step can log only the mean of a one-element tensor.")
            logged[name] = value

        def log_dict(dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            for name, value in dictionary.items():
                log(name, value, **kwargs)

        function, training = getattr(type(self.model), step), step == "training_step"
        batch, extras = self._extras.detach(batch) if training else (batch, {})
        keywords = self._extras.arguments(function, extras)
        arguments: Any = (self.model, self.prepared(batch), batch_idx)
        arguments = arguments[: 2 if len(inspect.signature(function).parameters) - len(keywords) == 2 else 3]
        counting = self._extras.counts.watching(batch, None) if training else contextlib.nullcontext()
        # One step may call the other, and must then get the user's own and not ours.
        own_steps = {name: getattr(type(self.model), name).__get__(self.model) for name in _STEPS}
        replacing = _replacing(self.model, log, log_dict, **own_steps)
        with replacing, self._traced.watching(step), self.casting_weights(), counting:
            result = function(*arguments, **keywords)
        outputs = dict(result) if isinstance(result, Mapping) else {} if result is None else {"loss": result}
        # Training follows the loss that is returned. A validation step may log its loss and return anything.
        returned = {name: value for name, value in outputs.items() if _is_number(value) and not value.dim()}
        if training and _is_number(outputs.get("loss")):
            returned["loss"] = outputs["loss"]
        named = {_SPLIT_IN_NAME.sub("", name): value for name, value in (*returned.items(), *logged.items())}
        self.check_names(returned if training else named, source, scoring=not training)
        metrics = {name: value.float().reshape(()) for name, value in named.items()}
        if training:
            metrics["loss"] = returned["loss"].float().reshape(())
            metrics = training_on_loss({name: self._extras.scaled(value, extras) for name, value in metrics.items()})
            outputs["loss"] = metrics["loss"]
        return {**outputs, **{_METRIC + name: value for name, value in metrics.items()}}


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


@contextlib.contextmanager
def _replacing(model: nn.Module, *methods: Callable[..., Any], **named: Any) -> Iterator[None]:
    replacements = {**{method.__name__: method for method in methods}, **named}
    before = {name: vars(model)[name] for name in replacements if name in vars(model)}
    vars(model).update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del vars(model)[name]
        vars(model).update(before)


def _problems(model: nn.Module, config: Config) -> Iterator[str]:
    if not any(base.__module__.startswith("pytorch_lightning.") for base in type(model).__mro__):
        yield " from `lightning`. Import its base class from pytorch_lightning."
    if config.trainer.target != LIGHTNING:
        yield ", which needs trainer=lightning."
    if config.task.target != CLASSIFICATION or any(config.task.arguments.values()) or config.mixup_alpha:
        yield ", whose steps decide the loss. Leave task and mixup_alpha at their defaults."
    if not defines(model, "validation_step"):
        yield " without a validation_step, which a run needs for its scores."
    if not model.automatic_optimization:
        yield " with manual optimisation, but an IPU runs the backward pass and the update itself."
    if defines(model, "configure_optimizers") and config.optimizer.target != OWN_OPTIMIZER:
        yield " with configure_optimizers. Choose that with optimizer=own, or remove it to use the optimizer group."
    if defines(model, "configure_callbacks"):
        yield " with configure_callbacks, but callbacks see no metrics. Remove it: a run keeps its best checkpoint."
    for hook in ("train_dataloader", "val_dataloader"):
        if defines(model, hook):
            yield f" with a {hook}, which a run would not use. Remove it, and name its Dataset as data._target_."
    for hook in ("optimizer_step", "configure_gradient_clipping", "on_before_optimizer_step", "on_after_backward"):
        if defines(model, hook):
            yield f" with {hook}, which cannot take effect, as gradients never leave an IPU."
