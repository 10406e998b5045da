"""Surveying a PyTorch model for the planner. It runs on our own tracer, whatever will train the model."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ipu_core import backend
from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.config.schema import TARGETS
from ipu_core.data import ImageData
from ipu_core.planner import Layout, Layouts, split_layers
from ipu_core.planner.layouts import AFTER_LAYER, HALFWAY
from ipu_core.tasks.base import Objective
from ipu_core.tasks.lightning_module import OwnModule
from ipu_core.trainers.executor import refusal

from . import placement
from .assemble import assemble
from .components import Data

TWIN_NOTE = "The TensorFlow model is planned through its PyTorch twin."


class Surveyed(NamedTuple):
    survey: profiling.Survey
    storage: Mapping[int, profiling.Storage]


def lay_out(objective: Objective, optimizer: Any, config: Config, data: Data) -> Layout:
    """Before the model is placed. One that cannot be analysed is split evenly, and left to its compiler to judge."""
    layers = placement.count_layers(objective.model, config)
    even = split_layers(config.ipu, layers)
    try:
        surveyed = survey(objective, optimizer, config, data)
    except Exception as error:
        return Layout(even, note=f"The model could not be analysed: {reason(error)}")
    layout = Layouts(*surveyed, config, layers).choose()
    refuse_breaches(layout)
    return layout


def refuse_breaches(layout: Layout) -> None:
    if layout.breaches and backend.strict.is_on():
        raise InputError(*(f"Strict mode refuses the model. {each}" for each in layout.breaches))


def rehearse_evaluation(objective: Objective, config: Config, data: Data, rows: int) -> None:
    """Trace the evaluation of a user's code now, so that what it refuses is not found after an epoch of training."""
    if all(getattr(config, group).target in TARGETS[group] for group in ("model", "data", "task")):
        return

    def forward(batch: Any, index: Tensor) -> Any:
        if isinstance(objective, OwnModule):
            return objective.step("validation_step", batch, index)
        return objective(*objective.evaluation_inputs(batch))

    inputs = (_micro_batch(data, data.val, rows), torch.empty(1, dtype=torch.int64, device="meta"))
    with backend.emulating():
        try:
            profiling.rehearse_inference(objective, forward, inputs)
        except backend.poptorch().Error as error:
            raise refusal(error) from error
        except (AttributeError, RuntimeError, TypeError):
            # A LightningModule's step may need its trainer, or what its hooks set up.
            if not isinstance(objective, OwnModule):
                raise


def lay_out_twin(twin: nn.Module, config: Config, data: Data) -> Layout:
    with backend.emulating():
        layout = lay_out(*assemble(twin, data, config), config, data)
    return layout._replace(note=layout.note or TWIN_NOTE)


def survey(objective: Objective, optimizer: Any, config: Config, data: Data) -> Surveyed:
    starts = [each for each in placement.stage_starts(objective) if isinstance(each, nn.Module)]
    layers = starts[: placement.count_layers(objective.model, config)]
    labelled: dict[Any, str] = dict.fromkeys(layers, AFTER_LAYER)
    labelled.update({each.halfway: HALFWAY for each in layers if isinstance(getattr(each, "halfway", 0), nn.Module)})

    def forward(batch: Any, index: Tensor) -> None:
        if isinstance(objective, OwnModule):
            objective.step("training_step", batch, index)
        else:
            objective.train()(*objective.training_inputs(batch))

    batch = _micro_batch(data, data.train, config.ipu.micro_batch)
    inputs = (
        (*batch, torch.empty(1, device="meta")) if config.mixup_alpha else batch,
        torch.empty(1, dtype=torch.int64, device="meta"),
    )
    with backend.emulating():
        found = profiling.take_survey(objective, forward, inputs, starts, labelled)
    if any(ipu for _, ipu in found.blocks):
        raise InputError("it places its own blocks on IPUs, and the planner knows only ipu.layers_per_ipu.")
    return Surveyed(found, profiling.optimizer_storage(optimizer))


def reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return (
        text if isinstance(error, InputError) or type(error).__name__ == "Error" else f"{type(error).__name__}: {text}"
    )


def _micro_batch(data: Data, split: Any, rows: int) -> Any:
    """Shapes and types alone, as the split's loader would give them."""
    if isinstance(data, ImageData):
        image = torch.empty(1, data.channels, data.image_size, data.image_size, dtype=torch.uint8, device="meta")
        sample = (image, torch.zeros(1, dtype=torch.int64))
    else:
        sample = split.first
    return tree_map(lambda each: torch.empty(rows, *each.shape[1:], dtype=each.dtype, device="meta"), sample)
