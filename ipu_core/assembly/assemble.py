"""From a plain model to what is compiled: its task, in the run's precision, and its optimiser."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from ipu_core.config import Config, InputError
from ipu_core.config.schema import OWN_OPTIMIZER, TRANSFORMERS
from ipu_core.formats import format_for
from ipu_core.interfaces import Data
from ipu_core.tasks.base import Task, TaskSettings
from ipu_core.tasks.lightning_module import LightningSteps, defines, runs_its_own_steps
from ipu_core.tasks.user_task import UserTask

from . import precision
from .components import build, check_arguments, factory_of
from .input_checks import refuse_integers_in_float_layers

_DEPEND_ON_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)


def assemble(model: nn.Module, data: Data, config: Config) -> tuple[Task, Any]:
    task = _task(model, data, config)
    precision.cast_weights(model, config.precision)
    # A `transformers` model casts its input back to the format of its weights.
    if not task.casts_inputs or config.model.target in TRANSFORMERS:
        precision.cast_activations(model, config.precision)
    if task.pixels is None:
        refuse_integers_in_float_layers(model)
    return task, _optimizer(model, config)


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


def _task(model: nn.Module, data: Data, config: Config) -> Task:
    """The target is a `Task` class, or else a user's function or callable class, which `UserTask` adapts."""
    needs_accuracy = config.require.min_val_accuracy is not None
    settings = TaskSettings(format_for(config.precision, "compute"), config.mixup_alpha, config.seed, needs_accuracy)
    if runs_its_own_steps(model, data, config):
        return LightningSteps(model, data, settings, config.model.target)
    component, factory = config.task, factory_of(config.task)
    if not inspect.isclass(factory.func):
        check_arguments(component, factory, "model", "batch")
        return UserTask(model, data, settings, factory, str(component))
    if issubclass(factory.func, Task):
        return build(component, model, data, settings)
    return UserTask(model, data, settings, build(component), str(component))


def _optimizer(model: Any, config: Config) -> Any:
    settings = precision.optimizer_settings(config.precision, config.optimizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError(f"{config.model.target} has no parameters to train. It must create them in its constructor.")
    if config.optimizer.target != OWN_OPTIMIZER:
        return build(config.optimizer, trained, **settings)
    if not defines(model, "configure_optimizers"):
        raise InputError(f"optimizer=own needs a LightningModule with configure_optimizers, not {config.model.target}.")
    optimizer = build(config.optimizer, model.configure_optimizers(), **settings)
    # An IPU would also update those that the optimiser was not given.
    given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in trained:
        parameter.requires_grad_(id(parameter) in given)
    return optimizer
