"""Refusing a run that cannot fit in this machine's memory, before its model is built."""

from __future__ import annotations

import math

from ipu_core.config import Config
from ipu_core.config.limits import check_memory
from ipu_core.config.schema import MLP, TRANSFORMERS, VIT, Component
from ipu_core.data import ImageData
from ipu_core.image_sizes import sides
from ipu_core.interfaces import Data
from ipu_core.models.vit import default_patch_size


def check_footprint(config: Config, data: Data, on_cpu: bool, training: bool) -> None:
    """Each size is a lower bound. On a GPU or an IPU, only the weights and the images pass through this machine."""
    images = data.images()
    if images is None:
        return
    ipu = config.ipu
    rows = ipu.micro_batch * (
        ipu.gradient_accumulation * ipu.device_iterations if training else ipu.evaluation_iterations
    )
    check_memory(rows * math.prod(images.preprocessing.shape), "One call's images", "Use a smaller batch.")
    if config.model.is_ours and config.model.target not in (*TRANSFORMERS, MLP):  # Those are checked as they are built.
        weights, activations = least_values(config.model, images)
        remedy = "Use a smaller model, data.image_size or ipu.micro_batch. `ipu-core plan` needs no such memory."
        values = 2 * weights + ipu.micro_batch * activations if on_cpu and training else weights
        values = max(weights, values // ipu.stage_processes)  # Each process builds the whole model, and keeps a share.
        check_memory(4 * values, "This model", remedy)


def least_values(component: Component, data: ImageData) -> tuple[int, int]:
    """Of one of our models: its weights, and what one sample leaves for the backward pass."""
    size, model = data.image_size, component.arguments
    lengths = sides(size)
    if component.target != VIT:
        return 0, model.get("layers", 6) * math.prod(lengths) * 4
    width, layers, patch = model["width"], model["layers"], model["patch_size"] or default_patch_size(size)
    tokens = math.prod(side // patch for side in lengths)
    weights = width * (layers * (4 * width + 2 * model["mlp_width"]) + data.channels * patch**2 + len(data.classes))
    in_a_layer = tokens * max(3 * width + model["heads"] * tokens, model["mlp_width"])
    return weights, (1 if model["freeze"] else layers) * in_a_layer
