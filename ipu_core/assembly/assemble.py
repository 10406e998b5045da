"""From a plain model to what is compiled: its task, in the run's precision, and its optimiser."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
from typing import Any

from torch import nn

from ipu_core.config import Config, InputError
from ipu_core.config.schema import OWN_OPTIMIZER, TRANSFORMERS, Component
from ipu_core.formats import FLOAT32, format_for
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import defines
from ipu_core.models import attention
from ipu_core.tasks.base import Batching, Task, TaskSettings
from ipu_core.tasks.user_steps import takes_step_number
from ipu_core.tasks.user_task import UserTask

from . import precision
from .components import build, check_arguments, factory_of
from .input_checks import refuse_integers_in_float_layers
from .serialization import serialize_vocabulary

_MOST_PLANNED_EPOCHS = 100
_DEPEND_ON_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)


def assemble(model: nn.Module, data: Data, config: Config, marked: bool = False) -> tuple[Task, Any]:
    """`marked` has each traced operation know its module."""
    task = build_task(model, data, config)
    # A `transformers` model casts its input back to the format of its weights.
    casts_layers = not task.casts_inputs or config.model.target in TRANSFORMERS
    precision.apply(model, config.precision, task.casts_inputs, casts_layers, marked)
    if task.pixels is None:
        refuse_integers_in_float_layers(model)
    _adjust_transformers(model, config)
    serialize_vocabulary(model, config.ipu.embedding_serialization)
    return task, _optimizer(task, config)


def modes_note(task: Task) -> str:
    """For the plan: the layers that stay in evaluation mode, where that changes what they do."""
    kept = {each for each in task.kept_in_evaluation if isinstance(each, _DEPEND_ON_MODE)}
    names = [name for name, module in task.model.named_modules() if module in kept]
    if not names:
        return ""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return (
        f"Kept in evaluation mode, as the constructor left them: {', '.join(names[:3])}{more}. They have no "
        "dropout, and fixed statistics. To train them as usual, call .train() there"
    )


def _adjust_transformers(model: nn.Module, config: Config) -> None:
    attention.make_traceable(model)
    if format_for(config.precision, "compute") != FLOAT32:
        attention.keep_masks_in_range(model)
        if config.model.target in TRANSFORMERS:
            attention.compute_in_half(model)


def build_task(model: nn.Module, data: Data, config: Config) -> Task:
    """The target is a `Task` class, or else a user's function or callable class, which `UserTask` adapts."""
    component, metrics = _without_metrics(config)
    by_layer = bool(config.precision.layers)  # The model then casts its own inputs, since its first layer may be wide.
    compute = FLOAT32 if by_layer else format_for(config.precision, "compute")
    required, batching = _required_scores(config, data), _batching(config, len(data.train))
    settings = TaskSettings(compute, config.mixup_alpha, config.seed, required, metrics, batching, by_layer)
    if defines(model, "training_step"):
        # The module's other scores need not come from its validation.
        of_val = {each.key: required[each.key] for each in config.require.bounds if each.score.startswith("val_")}
        if task := _lightning().own_steps(model, data, config, settings._replace(required=of_val)):
            return task
    if len(data.train) and not len(data.val):  # A dry run may have no samples at all.
        raise InputError(f"{data.source} has no validation data, which only a LightningModule's steps can do without.")
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        if defines(data.datamodule, hook, "LightningDataModule"):
            raise InputError(f"{data.source} has {hook}, which runs only with a LightningModule's own steps.")
    return _named_task(component, model, data, settings)


def _lightning() -> Any:
    """On demand, since it imports torchmetrics."""
    return importlib.import_module(".lightning_module", __package__)


def predicting_task(model: nn.Module, data: Data, config: Config) -> Task:
    """For its `predictions` and `decode` alone: in float32, and without a LightningModule's steps."""
    return _named_task(_without_metrics(config)[0], model, data, TaskSettings(FLOAT32, 0.0, config.seed, {}, {}))


def _named_task(component: Component, model: nn.Module, data: Data, settings: TaskSettings) -> Task:
    factory = factory_of(component)
    if not inspect.isclass(factory.func):
        check_arguments(
            component, factory, "model", "batch", **({"step_number": 1} if takes_step_number(factory) else {})
        )
        return UserTask(model, data, settings, factory, str(component))
    if issubclass(factory.func, Task):
        return build(component, model, data, settings)
    return UserTask(model, data, settings, build(component), str(component))


def _without_metrics(config: Config) -> tuple[Component, dict[str, functools.partial[Any]]]:
    """The task without its key `metrics`, and what builds each of those. A user's task may take the key itself."""
    task = config.task
    rest = dataclasses.replace(task, arguments={k: v for k, v in task.arguments.items() if k != "metrics"})
    if not task.is_ours and task != rest:
        takes_key = "metrics" in inspect.signature(factory_of(rest).func).parameters
        if takes_key or (task.arguments["metrics"] and not config.metrics):
            return task, {}
    return rest, {name: _metric_factory(each) for name, each in config.metrics.items()}


def _metric_factory(component: Component) -> functools.partial[Any]:
    torchmetrics = importlib.import_module("torchmetrics")
    try:
        factory = factory_of(component)
    except ImportError as error:
        raise InputError(f"Cannot load {component}: torchmetrics has no such class.") from error
    if not inspect.isclass(factory.func) or not issubclass(
        factory.func, (torchmetrics.Metric, torchmetrics.MetricCollection)
    ):
        raise InputError(f"{component} must be a subclass of torchmetrics.Metric.")
    return factory


def _batching(config: Config, samples: int) -> Batching:
    """`max_steps` must not change a run's shapes, unless `epochs` is so large that it only stands for "no limit"."""
    ipu, epochs = config.ipu, config.epochs
    limit = config.schedule.total_steps or (config.max_steps if epochs > _MOST_PLANNED_EPOCHS else None)
    if limit and samples >= ipu.combined_batch:
        epochs = min(epochs, 1 + limit // (samples // ipu.combined_batch * ipu.device_iterations))
    return Batching(ipu.micro_batch, ipu.evaluation_batch, epochs)


def _required_scores(config: Config, data: Data) -> dict[str, str]:
    for bound in config.require.bounds:
        if bound.score.startswith("test_") and data.test is None:
            raise InputError(f"{bound.key} bounds a test score, but {data.source} has no test split.")
    return {bound.key: bound.score.partition("_")[2] for bound in config.require.bounds}


def _optimizer(task: Any, config: Config) -> Any:
    model, settings = task.model, precision.optimizer_settings(config.precision, config.optimizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError(f"{config.model.target} has no parameters to train. It must create them in its constructor.")
    if config.optimizer.target != OWN_OPTIMIZER:
        return build(config.optimizer, trained, **settings)
    if not defines(model, "configure_optimizers"):
        raise InputError(f"optimizer=own needs a LightningModule with configure_optimizers, not {config.model.target}.")
    if task.needs_lightning:
        configured, task.schedulers = _lightning().configured_optimizer(model)
        optimizer = build(config.optimizer, configured, **settings)
        for each in task.schedulers:
            _lightning().hand_over(each.scheduler, optimizer)
    else:
        optimizer = build(config.optimizer, model.configure_optimizers(), **settings)
    # An IPU would also update those that the optimiser was not given.
    given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in trained:
        parameter.requires_grad_(id(parameter) in given)
    return optimizer
