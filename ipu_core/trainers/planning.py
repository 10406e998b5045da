"""Surveying a PyTorch model for the planner. It runs on our own tracer, whatever will train the model."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ipu_core import backend
from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.data import ImageData
from ipu_core.planner import Layout, Layouts, split_layers
from ipu_core.planner.layouts import AFTER_LAYER, HALFWAY

from . import placement
from .assembly import assemble
from .components import Data
from .objective import Objective
from .own_module import OwnModule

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
    return Layouts(*surveyed, config, layers).choose()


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

    inputs = (_micro_batch(config, data), torch.empty(1, dtype=torch.int64, device="meta"))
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


def _micro_batch(config: Config, data: Data) -> Any:
    """Shapes and types alone, as the training loader would give them."""
    if isinstance(data, ImageData):
        image = torch.empty(1, data.channels, data.image_size, data.image_size, dtype=torch.uint8, device="meta")
        sample = (image, torch.zeros(1, dtype=torch.int64))
    else:
        sample = data.train.first
    rows = config.ipu.micro_batch
    batch = tree_map(lambda each: torch.empty(rows, *each.shape[1:], dtype=each.dtype, device="meta"), sample)
    return (*batch, torch.empty(1, device="meta")) if config.mixup_alpha else batch
