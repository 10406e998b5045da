"""Settings that `trainer=tensorflow` cannot honour."""

from __future__ import annotations

from typing import Iterator

from .schema import CLASSIFICATION, OWN_OPTIMIZER, TARGETS, Config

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
        f"task._target_={config.task.target}: it only classifies": config.task.target != CLASSIFICATION,
        "task.class_weights or task.label_smoothing": any(
            config.task.arguments.get(name) for name in ("class_weights", "label_smoothing")
        ),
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
