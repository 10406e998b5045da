"""For a task with one target for each text: the model's outputs for each, packed or not."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from ipu_core.models.text import pools_first_token, text_logits

from .packing import Packing, Shape, with_segments


def packed_texts(model: Any, packing: Packing, inputs: Any, micro_batch: int, shape: Shape) -> dict[str, Tensor]:
    """On the host. Adds each text's row, and the place of the token that stands for it."""
    packed = packing.pack(inputs, micro_batch, shape)
    last = (inputs["attention_mask"].sum(dim=1) - 1).clamp(min=0)
    pooled = packed.starts + (0 if pools_first_token(model.config.model_type) else last)
    return {**packed.inputs, "rows": packed.rows, "pooled": pooled}


def text_count(inputs: Mapping[str, Tensor]) -> int:
    return len(inputs["rows" if "rows" in inputs else "input_ids"])


def text_outputs(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    if "rows" not in inputs:
        return text_logits(model, with_segments(inputs))
    count = text_count(inputs)
    # The head reads every text's place in every row. That costs little, and needs no further shape to be fixed.
    logits = text_logits(model, inputs, inputs["pooled"].expand(len(inputs["input_ids"]), count))
    own = inputs["rows"].long() * count + torch.arange(count, device=logits.device)
    return logits.flatten(0, 1).index_select(0, own)
