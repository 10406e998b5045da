"""Calling any model on rows of tokens: one of `transformers`, or a user's plain module."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from ipu_core.config import InputError
from ipu_core.hugging_face import is_version_4

from .attention import TextsApart
from .structure import is_transformers, layers_of, with_hidden_states

# Architectures whose texts are tested to have the same logits packed as alone, and the token that each classifies by.
_FIRST_TOKEN = ("albert", "bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
_LAST_TOKEN = ("gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "opt", "phi", "qwen2")
PACKABLE = (*_FIRST_TOKEN, *_LAST_TOKEN)
_NOT_IN_VERSION_4 = ("distilbert", "opt")  # The first takes no positions there, and the second flattens its scores.
_PLAIN_OUTPUTS = {"return_dict": True, "use_cache": False}


def text_logits(model: Any, inputs: Mapping[str, Tensor], positions: Tensor | None = None) -> Tensor:
    """`inputs` are of shape (rows, length). `segments` numbers the texts of a row from 1, and its padding is 0.

    Packed rows also have `position_ids`, which restart at 0 in each text. With `positions`, of shape (rows, slots),
    the logits are of shape (rows, slots, outputs): those of these tokens, or of the texts that are pooled there.
    """
    is_packed, real = "position_ids" in inputs, inputs["segments"] > 0
    if is_packed and not (is_transformers(model) and can_pack(model.config.model_type)):
        raise InputError(f"{type(model).__name__} is not known to keep packed texts apart. Use data.packing=false.")
    if not is_transformers(model):
        logits = _plain_logits(model, inputs, real)
        return logits if positions is None else _at(positions, logits)
    arguments = _arguments(model, inputs, real)

    def call() -> Tensor:
        if not is_packed:
            return model(**arguments)["logits"]
        with TextsApart(inputs["segments"]) as apart:
            logits = model(**arguments)["logits"]
        if not apart.attentions:
            raise InputError("Packing needs a model with attn_implementation=eager. Use data.packing=false.")
        return logits

    if _classifies_texts(model) and model.config.is_encoder_decoder and hasattr(model, "classification_head"):
        return _of_end_tokens(model, call, real.long().sum(1, keepdim=True) - 1, positions)
    if positions is None:
        return call()
    if not _classifies_texts(model):
        return _of_tokens(model, call, positions)
    if pools_first_token(model.config.model_type):
        return _of_first_tokens(model, call, positions)
    return _of_last_tokens(model, call, positions, arguments["input_ids"])


def can_pack(model_type: str | None) -> bool:
    return model_type in PACKABLE and not (model_type in _NOT_IN_VERSION_4 and is_version_4())


def pools_first_token(model_type: str) -> bool:
    """Whether a classifier of this packable architecture reads a text's first token, and not its last."""
    return model_type in _FIRST_TOKEN


def longest_text(model: Any) -> int | None:
    """The most tokens that a `transformers` model takes, if it says."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return most - _first_position(model) if most and most > 0 else None


def check_sizes(model: Any, sizes: Mapping[str, Any]) -> None:
    """Against the data's `model_arguments`. An IPU would not notice an index beyond a table."""
    length, most = sizes.get("sequence_length", 0), longest_text(model)
    if most is not None and length > most:
        raise InputError(f"data.sequence_length={length} is more than the {most:,} tokens that this model can take.")
    tokens, rows = sizes.get("vocabulary_size", 0), getattr(model.config.get_text_config(), "vocab_size", None)
    if rows is not None and tokens > rows:
        raise InputError(f"The tokenizer has {tokens:,} tokens, but the model has only vocab_size={rows}.")


def _classifies_texts(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _first_position(model: Any) -> int:
    """RoBERTa and its like count from after their padding's number."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _arguments(model: Any, inputs: Mapping[str, Tensor], real: Tensor) -> dict[str, Any]:
    config, ids = model.config.get_text_config(), inputs["input_ids"].long()
    padding = getattr(config, "pad_token_id", None)
    if padding is not None and padding >= 0:  # Some models find their positions, or a text's end, by it.
        ids = ids.masked_fill(~real, padding)
    arguments: dict[str, Any] = {"input_ids": ids, "attention_mask": real.long()}
    if "position_ids" in inputs:
        # Padding is one more text of the row, so that no query is left with nothing to see.
        arguments["attention_mask"] = torch.ones_like(ids)
        arguments["position_ids"] = inputs["position_ids"].long() + _first_position(model)
    # GPT-2 takes them too, but would look them up as words.
    if "token_type_ids" in inputs and getattr(config, "type_vocab_size", 0) > 1:
        arguments["token_type_ids"] = inputs["token_type_ids"].long()
    if getattr(config, "summary_type", None) == "last" and _classifies_texts(model):
        # XLNet reads a row's last token, so its padding must come first.
        places = (torch.arange(ids.shape[1], device=ids.device) + real.long().sum(1, keepdim=True)) % ids.shape[1]
        arguments = {name: value.gather(1, places) for name, value in arguments.items()}
    taken = inspect.signature(model.forward).parameters
    return {**arguments, **{name: value for name, value in _PLAIN_OUTPUTS.items() if name in taken}}


def _plain_logits(model: nn.Module, inputs: Mapping[str, Tensor], real: Tensor) -> Tensor:
    offered = {"attention_mask": real, "token_type_ids": inputs.get("token_type_ids")}
    taken = inspect.signature(model.forward).parameters
    named = {name: value.long() for name, value in offered.items() if name in taken and value is not None}
    outputs = model(inputs["input_ids"].long(), **named)
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    if not isinstance(logits, Tensor):
        raise InputError(f'The model must give logits, or a dict with "logits", but gave a {type(outputs).__name__}.')
    return logits


def _at(positions: Tensor, values: Tensor) -> Tensor:
    """From (rows, length, width) to (rows, slots, width)."""
    if values.dim() != 3:
        raise InputError(f"The model must give logits for each token, but gave shape {tuple(values.shape)}.")
    rows, length, width = values.shape
    flat = positions.long() + length * torch.arange(rows, device=positions.device)[:, None]
    return values.reshape(-1, width).index_select(0, flat.reshape(-1)).reshape(rows, -1, width)


def _changing(module: nn.Module, change: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[Any]:
    return module.register_forward_hook(lambda _, inputs, output: with_hidden_states(output, change), prepend=True)


def _of_tokens(model: Any, call: Callable[[], Tensor], positions: Tensor) -> Tensor:
    """The head sees only these tokens."""
    chosen: list[Tensor] = []

    def choose(hidden: Tensor) -> Tensor:
        chosen.append(_at(positions, hidden))
        return chosen[0]

    # OPT calls its decoder, and not the body that holds it. Some others call neither.
    with _changing(getattr(model.base_model, "decoder", model.base_model), choose):
        logits = call()
    return logits if chosen else _at(positions, logits)


class _BodyEnded(Exception):
    """Holds the hidden states."""


def _of_end_tokens(model: Any, call: Callable[[], Tensor], ends: Tensor, positions: Tensor | None) -> Tensor:
    """BART and T5 classify by the token that ends a text. They pick it out with a shape that depends on the data."""

    def stop(hidden: Tensor) -> Tensor:
        raise _BodyEnded(hidden)

    try:
        with _changing(model.base_model, stop):
            return call()
    except _BodyEnded as ended:
        logits = model.classification_head(_at(ends, ended.args[0]))
    return logits[:, 0] if positions is None else logits


def _of_first_tokens(model: Any, call: Callable[[], Tensor], positions: Tensor) -> Tensor:
    """After the last layer, each text becomes a row of one token."""
    with _changing(layers_of(model)[-1], lambda hidden: _at(positions, hidden).flatten(0, 1)[:, None]):
        return call().reshape(*positions.shape, -1)


def _of_last_tokens(model: Any, call: Callable[[], Tensor], positions: Tensor, ids: Tensor) -> Tensor:
    """A decoder scores every token, and takes the last that is not its padding token, which may also end a text."""
    places = torch.arange(ids.shape[1], device=ids.device)
    candidates = (ids != model.config.pad_token_id)[:, None] & (places <= positions[..., None])
    scores: list[Tensor] = []
    with model.score.register_forward_hook(lambda _, inputs, output: scores.append(output)):
        call()
    return _at((places * candidates.long()).amax(-1), scores[0])
