"""A text workload's stock `transformers` model and its tokens, which both we and the peers train on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .workloads import BATCHES, CLASSES, TextWorkload

IGNORED = -100
_PADDING = 0


def stock_model(workload: TextWorkload, attention: str | None = None) -> nn.Module:
    """With the library's default attention, unless another is named."""
    import transformers

    transformers.logging.set_verbosity_error()  # It warns that GPT-2 uses the usual loss.
    keys = {"num_hidden_layers": workload.layers, "vocab_size": workload.vocabulary, **workload.config}
    special = {"pad_token_id": _PADDING, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(workload.option, **keys, **special, use_cache=False, num_labels=CLASSES)
    head = "CausalLM" if workload.is_language_model else "SequenceClassification"
    kind = getattr(transformers, f"AutoModelFor{head}")
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=attention)


def stock_batches(workload: TextWorkload) -> list[tuple[Tensor, Tensor]]:
    """Token ids and `labels`. The rows are full, so a peer needs no mask, and packing gains us nothing."""
    generator = torch.Generator().manual_seed(0)
    shape = (BATCHES, workload.batch, workload.length)
    ids = torch.randint(_PADDING + 1, workload.vocabulary, shape, generator=generator)
    if workload.is_language_model:
        # Nothing predicts a row's first token, so its label becomes the last's when we shift them.
        return list(zip(ids, F.pad(ids[..., 1:], (1, 0), value=IGNORED)))
    return list(zip(ids, torch.randint(CLASSES, shape[:2], generator=generator)))


def our_batches(workload: TextWorkload) -> list[tuple[dict[str, Tensor], Tensor]]:
    """The same as `data=text` would give them: with a mask, and a language model's targets already shifted."""
    return [
        (_inputs(ids), labels.roll(-1, 1) if workload.is_language_model else labels)
        for ids, labels in stock_batches(workload)
    ]


def _inputs(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Rows(torch.utils.data.Dataset):
    """Our run's `data._target_`. It gives the model its sizes, and the planner its shapes."""

    def __init__(self, split: str, samples: int, length: int, vocabulary: int, classes: int | None) -> None:
        self.samples, self.classes = samples, classes
        self.ids = torch.full((length,), _PADDING + 1)
        special = {"pad": _PADDING}
        self.model_arguments = {"vocabulary_size": vocabulary, "sequence_length": length, "special_tokens": special}

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Any:
        return _inputs(self.ids), index % self.classes if self.classes else self.ids
