"""Surveying a PyTorch model for the planner. It runs on our own tracer, whatever will train the model."""

from __future__ import annotations

import traceback
from typing import Any, Mapping, NamedTuple

from torch import nn

from ipu_core import backend
from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.config.precision_checks import only_emulated
from ipu_core.config.schema import TRANSFORMERS
from ipu_core.interfaces import Data
from ipu_core.planner import Layout, Layouts, split_layers
from ipu_core.planner.layouts import AFTER_LAYER, HALFWAY
from ipu_core.tasks.base import Task

from . import placement, precision
from .assemble import assemble
from .input_checks import micro_batch_like, refusal

TWIN_NOTE = "The estimate is made from the PyTorch version of the TensorFlow model."


class Surveyed(NamedTuple):
    survey: profiling.Survey
    storage: Mapping[int, profiling.Storage]


def lay_out(task: Task, optimizer: Any, config: Config, data: Data) -> Layout:
    """Before the model is placed. One that cannot be analysed is split evenly, and left to its compiler to judge."""
    layers = placement.count_layers(task.model, config.ipu)
    even = split_layers(config.ipu, layers)
    try:
        surveyed = survey(task, optimizer, config, data)
    except Exception as error:
        if config.model.target in TRANSFORMERS:
            raise untraceable(error) from error
        return Layout(even, note=f"The model could not be analysed: {reason(error)}")
    layout = Layouts(*surveyed, config, layers).choose()
    refuse_breaches(layout)
    return layout


def untraceable(error: Exception) -> InputError:
    """For a library's model, whose traceback would tell the user nothing beyond the line at fault."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, backend.portable_poptorch.Error):
        return refusal(error)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "transformers" in each.filename]
    where = f" At {frames[-1].filename}:{frames[-1].lineno}." if frames else ""
    return InputError(f"The model cannot be compiled: {reason(error)[:300]}{where}")


def refuse_breaches(layout: Layout) -> None:
    if layout.breaches and backend.strict.is_on():
        raise InputError(*(f"Strict mode refuses the model. {each}" for each in layout.breaches))


def rehearse_evaluation(task: Task, data: Data, rows: int) -> None:
    """Trace the evaluation now, so that what it refuses is not found only after an epoch of training."""
    with backend.emulating():
        try:
            batch = task.evaluation_batch(micro_batch_like(data, "val", rows), rows)
            profiling.rehearse_inference(task, lambda batch: task(*task.evaluation_inputs(batch)), [batch])
        except backend.poptorch().Error as error:
            raise refusal(error) from error
        except Exception as error:
            # It may need what a module's own `train` sets up, which has not run.
            has_own_train = any(type(each).train is not nn.Module.train for each in task.model.modules())
            if isinstance(error, InputError) or not has_own_train:
                raise


def lay_out_twin(twin: nn.Module, config: Config, data: Data) -> Layout:
    with backend.emulating():
        layout = lay_out(*assemble(twin, data, config), config, data)
    return layout._replace(note=layout.note or TWIN_NOTE)


def survey(task: Task, optimizer: Any, config: Config, data: Data) -> Surveyed:
    starts = [each for each in placement.stage_starts(task) if isinstance(each, nn.Module)]
    layers = starts[: placement.count_layers(task.model, config.ipu)]
    labelled: dict[Any, str] = dict.fromkeys(layers, AFTER_LAYER)
    labelled.update({each.halfway: HALFWAY for each in layers if isinstance(getattr(each, "halfway", 0), nn.Module)})

    def forward(batch: Any) -> None:
        task.train()(*task.training_inputs(batch))

    inputs = [task.training_batch(micro_batch_like(data, "train", config.ipu.micro_batch), range(1, 2), 1)]
    refused = only_emulated(config.precision)
    emulation = precision.emulation(config.precision) if refused else None
    with backend.emulating():
        found = profiling.take_survey(task, forward, inputs, starts, labelled, emulation)
    if refused:
        found.breaches.append(backend.strict.Breach("format", f"{refused}."))
    if any(ipu for _, ipu in found.blocks):
        raise InputError("it places its own blocks on IPUs, and the planner knows only ipu.layers_per_ipu.")
    return Surveyed(found, profiling.optimizer_storage(optimizer, emulation))


def reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    is_ours = isinstance(error, (InputError, backend.portable_poptorch.Error))
    return text if is_ours else f"{type(error).__name__}: {text}"
