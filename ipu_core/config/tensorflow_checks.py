"""Settings that `trainer=tensorflow` cannot honour."""

from __future__ import annotations

from typing import Iterator

from .data_keys import IMAGE_TARGETS
from .groups import shipped_options
from .schema import CLASSIFICATION, OWN_OPTIMIZER, TARGETS, Component, Config

_KERAS_MODELS = ("ipu_core.models.CNN", "ipu_core.models.ResNet", "ipu_core.models.ViT")


def tensorflow_problems(config: Config) -> Iterator[str]:
    ipu, optimizer = config.ipu, config.optimizer.target
    if ipu.gradient_accumulation % ipu.stages:
        yield (
            f"trainer=tensorflow needs ipu.gradient_accumulation={ipu.gradient_accumulation} to be a multiple of "
            f"ipu.stages={ipu.stages}. Use {ipu.gradient_accumulation + -ipu.gradient_accumulation % ipu.stages}."
        )
    refused = {
        f"model._target_={config.model.target}: only cnn, resnet and the ViTs have Keras versions": (
            config.model.target not in _KERAS_MODELS
        ),
        f"{_named(config.task)}: it has only task=classification": config.task.target != CLASSIFICATION,
        f"{_named(config.data)}: it reads only images": config.data.is_ours and config.data.target not in IMAGE_TARGETS,
        f"optimizer._target_={optimizer}: it has only sgd, adam, adamw and lamb": (
            optimizer == OWN_OPTIMIZER or optimizer not in TARGETS["optimizer"]
        ),
        "optimizer.bias_correction=false": config.optimizer.arguments.get("bias_correction") is False,
        f"ipu.recomputation={ipu.recomputation}: it recomputes only whole stages": ipu.recomputation != "stages",
        "a list as ipu.memory_proportion: it takes one number": isinstance(ipu.memory_proportion, list),
        "ipu.executable_cache: TensorFlow takes that from TF_POPLAR_FLAGS": ipu.executable_cache is not None,
    }
    for setting in (setting for setting, used in refused.items() if used):
        yield f"trainer=tensorflow cannot honour {setting}. Change that, or use trainer=poptorch."


def _named(component: Component) -> str:
    """By its option, if it is one of ours."""
    options = shipped_options(component.group).items()
    name = next((name for name, keys in options if keys.get("_target_") == component.target), None)
    return f"{component.group}={name}" if name else f"{component.group}._target_={component.target}"
