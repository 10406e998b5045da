"""Drawing a language model's next tokens."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import math
from typing import Any

import torch
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.data.texts.encoding import Encoding
from ipu_core.models.structure import is_transformers
from ipu_core.models.text import longest_text, text_logits

_MOST_TOKENS = 10**6

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = 50
    temperature: float = 0.8
    top_k: int = 50
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, wanted, holds in (
            ("max-tokens", self.max_tokens, f"from 1 to {_MOST_TOKENS:,}", 1 <= self.max_tokens <= _MOST_TOKENS),
            ("temperature", self.temperature, "0 or more", 0 <= self.temperature < math.inf),
            ("top-k", self.top_k, "0 or more", self.top_k >= 0),
            ("top-p", self.top_p, "above 0, up to 1", 0 < self.top_p <= 1),
            ("seed", self.seed, "from 0 to 2^32 - 1", 0 <= self.seed < 2**32),
        ):
            if not holds:
                raise InputError(f"--{flag} must be {wanted}, not {value}.")

    def probabilities(self, logits: Tensor) -> Tensor:
        logits, order = logits.double().sort(descending=True, stable=True)
        kept = logits[: (self.top_k or None) if self.temperature else 1]
        shares = ((kept - kept[0]) / (self.temperature or 1)).softmax(dim=0)
        shares = shares[shares.cumsum(dim=0) - shares < self.top_p]
        return torch.zeros_like(logits).index_copy(0, order[: len(shares)], shares / shares.sum())


def continued(model: Any, encoding: Encoding, prompt: str, sampling: Sampling) -> str:
    """It ends early at the tokenizer's end of text. The model sees as many of the last tokens as it can take."""
    tokenizer, generator = encoding.tokenizer, torch.Generator().manual_seed(sampling.seed)
    ids = [*tokenizer.frame[0], *tokenizer.bare_ids([prompt])[0]]
    if not ids:
        raise InputError("The tokenizer finds no tokens in the prompt. Give another --prompt.")
    if tokenizer.special["unk"] in set(ids) - {tokenizer.special["bos"], tokenizer.special["eos"]}:
        _log.warning("Warning: the tokenizer does not know some of the prompt's characters.")
    window, given, cache = (is_transformers(model) and longest_text(model)) or encoding.length, len(ids), None
    for _ in range(sampling.max_tokens):
        with torch.no_grad():
            logits, cache = _next_logits(model, ids[-window:], cache if len(ids) <= window else None)
        if logits.isnan().any():
            raise InputError("These weights give NaN, as a diverged run's do. Try --checkpoint best.")
        token = int(torch.multinomial(sampling.probabilities(logits[: tokenizer.size]), 1, generator=generator))
        if token == tokenizer.special["eos"]:
            break
        ids.append(token)
    # Decoded together, since a token's spacing can depend on the one before it.
    return prompt + tokenizer.decode(ids)[len(tokenizer.decode(ids[:given])) :]


def _next_logits(model: Any, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
    """`cache` has the keys and values of all but the last token."""
    tokens = torch.tensor([ids])
    seen = torch.ones_like(tokens)
    if not is_transformers(model):
        return text_logits(model, {"input_ids": tokens, "segments": seen})[0, -1], None
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # Its older name.
    new = {"input_ids": tokens} if cache is None else {"input_ids": tokens[:, -1:], name: cache}
    outputs = model(**new, attention_mask=seen, use_cache=True, return_dict=True)
    fields = dict(outputs.items())  # Asking the outputs themselves for the older name would print a warning.
    return outputs["logits"][0, -1], fields.get("cache", fields.get("past_key_values"))
