"""Applying the `ipu` group to a PyTorch model and its options, from outside."""

from __future__ import annotations

import itertools
import os
from typing import Any

from torch import nn

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.config.schema import Ipu, Precision
from ipu_core.lightning_objects import defines
from ipu_core.models.structure import FOUND, is_transformers, structure, with_hidden_states
from ipu_core.planner import Layout
from ipu_core.tasks.base import Task

from . import precision


def new_options(
    ipu: Ipu, number_formats: Precision, seed: int, layout: Layout, device_iterations: int, training: bool
) -> Any:
    poptorch = backend.poptorch()
    options = backend.replicated_options(ipu.replicas)
    backend.spread_stages(options, ipu.stages, is_timed=ipu.report)
    options.deviceIterations(device_iterations)
    options.outputMode(poptorch.OutputMode.All).autoRoundNumIPUs(True).randomSeed(seed)
    precision.set_options(options, number_formats, training)
    if layout.head_returns:
        options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    if ipu.memory_proportion is not None:
        shares = ipu.memory_proportion
        each_stage = shares if isinstance(shares, list) else [shares] * ipu.stages
        options.setAvailableMemoryProportion({f"IPU{number}": float(each) for number, each in enumerate(each_stage)})
    if ipu.executable_cache:
        options.enableExecutableCaching(os.path.expanduser(ipu.executable_cache))
    if training:
        _set_training_options(options, ipu)
    return options


def _set_training_options(options: Any, ipu: Ipu) -> None:
    poptorch = backend.poptorch()
    options.Training.gradientAccumulation(ipu.gradient_accumulation)
    if ipu.reduction == "sum":
        options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    if ipu.optimizer_state == "off_chip" or ipu.optimizer_sharding:
        location = poptorch.TensorLocationSettings().useOnChipStorage(ipu.optimizer_state == "on_chip")
        options.TensorLocations.setOptimizerLocation(location.useReplicatedTensorSharding(ipu.optimizer_sharding))


def count_layers(model: nn.Module, ipu: Ipu) -> int:
    found = structure(model)
    if found:
        return len(found.layers)
    if ipu.stages > 1 or ipu.recomputation != "stages":
        setting = f"ipu.stages={ipu.stages}" if ipu.stages > 1 else f"ipu.recomputation={ipu.recomputation}"
        traced = ", and its steps do not call two modules with weights once each" * defines(model, "training_step")
        raise InputError(
            f"{setting} needs a model whose `layers` is an nn.Sequential or nn.ModuleList, "
            f"which {type(model).__name__} lacks{traced}. Use ipu=single."
        )
    return 0


def stage_starts(task: Task) -> list[Any]:
    """The modules at which an IPU's share can begin: each layer, and then the head, which is None if there is none."""
    found = structure(task.model)
    return [*found.layers, task.loss if found.head is None else found.head] if found else []


def first_modules(task: Task, layers_per_ipu: list[int]) -> list[nn.Module]:
    """Of each IPU after the first."""
    parts, firsts = stage_starts(task), list(itertools.accumulate(layers_per_ipu[:-1]))
    for ipu, first in enumerate(firsts, start=1):
        if parts[first] is None:
            raise InputError(
                f"IPU {ipu} would be empty: it gets no layers, and the model has no `head`. Use fewer ipu.stages."
            )
        if parts.count(parts[first]) > 1:
            raise InputError(
                f"IPU {ipu} would begin at layer {first}, a module that the model uses more than once. "
                "Give that layer a module of its own, or choose another ipu.layers_per_ipu."
            )
    return [parts[first] for first in firsts]


def place(task: Task, layout: Layout, recomputation: str) -> None:
    """Mark where each IPU's share begins. The stem comes before any mark, and so is on IPU 0."""
    for ipu, module in enumerate(first_modules(task, layout.layers_per_ipu), start=1):
        backend.poptorch().BeginBlock(module, ipu_id=ipu)
    if layout.head_returns:
        backend.poptorch().BeginBlock(stage_starts(task)[-1], ipu_id=0)
    _mark_recomputation(task.model, recomputation, layout.layers_per_ipu)


def check_recomputation(model: Any, recomputation: str) -> None:
    if recomputation == "half_layers" and not all(hasattr(layer, "halfway") for layer in _layers(model)):
        raise InputError(
            "ipu.recomputation=half_layers needs layers with a `halfway` module, as a ViT's have. "
            "Use ipu.recomputation=layers."
        )


def _mark_recomputation(model: Any, recomputation: str, layers_per_ipu: list[int]) -> None:
    """`half_layers` adds a checkpoint inside the middle layer of each IPU."""
    if recomputation == "stages":
        return
    check_recomputation(model, recomputation)
    layers = _layers(model)
    kept = list(layers)
    if recomputation == "half_layers":
        firsts = itertools.accumulate([0, *layers_per_ipu])
        kept += [layers[first + count // 2].halfway for first, count in zip(firsts, layers_per_ipu) if count]
    for module in kept:
        if is_transformers(model) or model in FOUND:
            module.register_forward_hook(_checkpoint_hidden_states, prepend=True)  # Before the head begins.
        else:
            module.register_forward_hook(_checkpoint)


def _layers(model: nn.Module) -> list[Any]:
    found = structure(model)
    return found.layers if found else []


def _checkpoint_hidden_states(module: nn.Module, inputs: Any, output: Any) -> Any:
    return with_hidden_states(output, backend.poptorch().recomputationCheckpoint)


def _checkpoint(module: nn.Module, inputs: Any, output: Any) -> Any:
    return backend.poptorch().recomputationCheckpoint(output)
