"""Settings that are each valid, but cannot work together."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from ipu_core.pipeline import least_accumulation

from .control_checks import control_problems
from .data_keys import TABLE, TEXT_MINI, TEXTS
from .errors import InputError
from .logger_keys import logger_problems
from .parse import parse
from .precision_checks import precision_problems, settled
from .process_checks import own_process_problems, process_problems, stage_process_problems
from .schema import CLASSIFICATION, HF, MLP, OWN_OPTIMIZER, TENSORFLOW, TRANSFORMERS, VIT, Component, Config, Ipu
from .smoke import shrunk_if_smoke
from .tensorflow_checks import tensorflow_problems

_MAX_C600_CARDS = 8
_MAX_SAMPLES_IN_A_CALL = 2**24
_FIXED_PARTS = {"ipu_core.models.CNN": 7, "ipu_core.models.LeakyCNN": 6}


def load_config(values: Mapping[str, Any], processes: int | None = 1) -> Config:
    """The typed config, or an `InputError` that lists everything wrong with it.

    `processes` is how many a launcher has started. With 1 the config decides, and None allows any number.
    """
    config = settled(parse(shrunk_if_smoke(values)))
    model_problems = list(_model_problems(config.model))
    problems = [*model_problems, *_ipu_problems(config.ipu), *precision_problems(config), *_schedule_problems(config)]
    problems += stage_process_problems(config)
    if processes:
        problems += process_problems(config.ipu, processes) if processes > 1 else own_process_problems(config)
    if config.mixup_alpha and config.task.target != CLASSIFICATION:
        problems.append(f"mixup_alpha blends class labels, which {config.task.target} may lack. Use mixup_alpha=0.")
    if config.data.target == TABLE and config.model.is_ours and config.model.target != MLP:
        problems.append(f"{config.model.target} cannot take the rows of data=table. Add model=mlp.")
    if config.data.target in (TEXTS, TEXT_MINI) and config.model.is_ours and config.model.target not in TRANSFORMERS:
        problems.append(f"{config.model.target} cannot read text. Add model=gpt2, model=bert or model=hf.")
    problems += logger_problems(config.logger)
    problems += control_problems(config)
    if config.weights_from and config.model.target == VIT and config.model.arguments["pretrained"]:
        problems.append("weights_from and model.pretrained both give the initial weights. Set one of them to null.")
    if config.trainer.target == TENSORFLOW:
        problems += tensorflow_problems(config)
    layers = _layer_count(config.model)
    if layers is not None and not model_problems:
        problems += split_problems(config.ipu, layers)
    if problems:
        raise InputError(*problems)
    return config


def split_problems(ipu: Ipu, layers: int) -> list[str]:
    """Why a model of so many layers cannot be laid out as `ipu` asks."""
    split, stages = ipu.layers_per_ipu, ipu.stages
    if isinstance(split, str):
        if layers >= stages - 2:
            return []
        return [
            f"ipu.stages={stages} needs a model of at least {stages} - 2 = {stages - 2} layers (the stem and the "
            f"head can each fill an IPU), but this one has {layers} to place. Use ipu.stages={layers + 2} or "
            "fewer, or a deeper model."
        ]
    name, remedy = f"ipu.layers_per_ipu={str(split).replace(' ', '')}", "Or use ipu.layers_per_ipu=auto."
    if len(split) != stages:
        return [f"{name} has {len(split)} entries, but ipu.stages={stages} needs one for each stage. {remedy}"]
    if sum(split) != layers:
        total = f"{' + '.join(map(str, split))} = {sum(split)}"
        return [f"{name} places {total} layers, but must place the model's {layers}. {remedy}"]
    if 0 in split[1:-1]:
        return [f"{name} leaves an IPU empty: only the first (the stem) and the last (the head) may be 0. {remedy}"]
    return []


def _layer_count(model: Component) -> int | None:
    """What `layers_per_ipu` counts. Anyone else's model is counted once it is built."""
    if model.target == "ipu_core.models.ResNet":
        return (model.arguments["layers"] - 2) // 2
    if model.target in (VIT, MLP):
        return model.arguments["layers"]
    return _FIXED_PARTS.get(model.target)


def _model_problems(model: Component) -> Iterator[str]:
    if model.target == "ipu_core.models.ResNet":
        layers = model.arguments["layers"]
        if layers < 8 or layers % 6 != 2:
            below = max(8, layers - (layers - 2) % 6)
            yield f"model.layers={layers} is not a ResNet's depth, which is 6N + 2. Use {below} or {below + 6}."
    if model.target == VIT:
        width, heads = model.arguments["width"], model.arguments["heads"]
        if width % heads:
            yield (
                f"model.width={width} must be a multiple of model.heads={heads}, but leaves {width % heads} over. "
                f"Use model.width={width + -width % heads}."
            )
        if model.arguments["pretrained"] and model.arguments["init"] != "torch":
            yield f"model.init={model.arguments['init']} would be overwritten by model.pretrained. Use model=vit_b16."
    if model.target == HF:
        if not model.arguments["pretrained"]:
            yield "model=hf needs model.pretrained: a name on the Hugging Face Hub, or a folder."
        lora = model.arguments["lora"]
        for name in (name for name, value in lora.items() if value is not None and not lora.get("rank")):
            yield f"model.lora.{name} needs model.lora.rank."


def _ipu_problems(ipu: Ipu) -> Iterator[str]:
    least = least_accumulation(ipu.stages)
    if ipu.gradient_accumulation < least:
        yield (
            f"ipu.gradient_accumulation={ipu.gradient_accumulation} cannot fill a pipeline of ipu.stages="
            f"{ipu.stages}, which needs 2 x {ipu.stages} - 1 = {least} micro batches. "
            f"Use ipu.gradient_accumulation={least} or more."
        )
    if ipu.combined_batch > _MAX_SAMPLES_IN_A_CALL:
        yield (
            "ipu.micro_batch x ipu.gradient_accumulation x ipu.replicas x ipu.device_iterations = "
            f"{ipu.combined_batch:,} samples in a call. The limit is {_MAX_SAMPLES_IN_A_CALL:,}."
        )
    if isinstance(ipu.memory_proportion, list) and len(ipu.memory_proportion) != ipu.stages:
        yield (
            f"ipu.memory_proportion has {len(ipu.memory_proportion)} entries, but ipu.stages={ipu.stages} needs one "
            "for each stage. Or give one number for all."
        )
    if ipu.chip == "C600" and ipu.optimizer_state == "off_chip":
        yield "ipu.chip=C600 has no off-chip memory. Use ipu.optimizer_state=on_chip."
    if ipu.chip == "C600" and ipu.ipus > _MAX_C600_CARDS:
        yield (
            f"ipu.chip=C600 links at most {_MAX_C600_CARDS} cards, but ipu.stages={ipu.stages} x ipu.replicas="
            f"{ipu.replicas} = {ipu.ipus}. Use fewer, or another chip."
        )


def _schedule_problems(config: Config) -> Iterator[str]:
    warmup, total = config.schedule.warmup_steps, config.schedule.total_steps
    if warmup and config.schedule.warmup_share is not None:
        yield "schedule.warmup_steps and schedule.warmup_share both set the warm-up. Set schedule.warmup_share=null."
    if config.schedule.decay == "own" and config.optimizer.target != OWN_OPTIMIZER:
        yield "schedule=own is the scheduler of a LightningModule's configure_optimizers. Add optimizer=own."
    if config.schedule.decay == "own" and (warmup or config.schedule.warmup_share):
        yield "schedule=own leaves the rate to the module's scheduler, so a warm-up must be part of that."
    if total is not None and warmup > total:
        yield f"schedule.warmup_steps={warmup} is more than schedule.total_steps={total}. Use {total} or fewer."
