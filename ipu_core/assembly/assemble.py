"""From a plain model to what is compiled: its objective, in the run's precision, and its optimiser."""

from __future__ import annotations

from typing import Any

from torch import nn

from ipu_core.config import Config, InputError
from ipu_core.config.schema import CLASSIFICATION, OWN_OPTIMIZER
from ipu_core.data import ImageData
from ipu_core.tasks.base import Objective
from ipu_core.tasks.classification import Classifier
from ipu_core.tasks.lightning_module import OwnModule, defines, runs_its_own_steps
from ipu_core.tasks.user_task import OwnTask

from . import precision
from .components import Data, build
from .input_checks import refuse_integers_in_float_layers


def assemble(model: nn.Module, data: Data, config: Config) -> tuple[Objective, Any]:
    objective = _objective(model, data, config)
    precision.cast_weights(model, config.precision)
    if not (isinstance(objective, Classifier) and isinstance(data, ImageData)):
        precision.cast_activations(model, config.precision)
    if not isinstance(data, ImageData):
        refuse_integers_in_float_layers(model)
    return objective, _optimizer(model, config)


def _objective(model: nn.Module, data: Data, config: Config) -> Objective:
    if runs_its_own_steps(model, data, config):
        return OwnModule(model, data, config)
    return Classifier(model, data, config) if config.task.target == CLASSIFICATION else OwnTask(model, data, config)


def _optimizer(model: Any, config: Config) -> Any:
    settings = precision.optimizer_settings(config)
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
