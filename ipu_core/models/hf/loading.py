"""Loading a checkpoint's weights, and refusing one that leaves a part of the body untrained."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from ipu_core.config import InputError
from ipu_core.hugging_face import is_version_4, refusing

from ..structure import layers_of
from . import architecture, heads


def options(trust_remote_code: bool) -> dict[str, Any]:
    """Float32 whatever the checkpoint holds, and attention and experts as plain operations of fixed shapes."""
    chosen = {"attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    if is_version_4():
        return {**chosen, "torch_dtype": torch.float32}
    return {**chosen, "dtype": torch.float32, "experts_implementation": "batched_mm"}


def load(name: str, config: Any, had: list[str], trust_remote_code: bool) -> tuple[Any, list[str]]:
    """`had` are the checkpoint's own classes."""
    head = getattr(config, heads.HEAD)
    # Before torch 2.6, a pickle can run code even with weights_only.
    safety: dict[str, Any] = {"weights_only": True} if torch.__version__ >= "2.6" else {"use_safetensors": True}
    if not is_version_4():
        safety["use_kernels"] = False  # They are code from the Hub.
    with refusing(f"model.pretrained={name} has no weights that we can load"):
        model, report = heads.auto_class(head).from_pretrained(
            architecture.location(name),
            config=config,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options(trust_remote_code),
            **safety,
        )
    resized = {each[0]: each[1:] for each in report["mismatched_keys"]}
    new = sorted({*report["missing_keys"], *resized})
    _refuse_untrained_body(name, model, new, resized)
    notes = [name]
    if new:
        modules = list(dict.fromkeys(each.rpartition(".")[0] or each for each in new))
        notes.append(f"new weights for {', '.join(modules[:4])}{' and more' * (len(modules) > 4)}")
    elif head not in (heads.CAUSAL, heads.MASKED):
        notes.append(heads.reuse_head(model, had))
    return model, notes


def match_reopened(model: Any, outline: Any, keys: Mapping[str, Any]) -> None:
    """A reopened run builds its model from the config, as `outline` was, and must get the same one."""
    for name, parameter in outline.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)  # Loading thaws a table of sines.
    if len(list(model.parameters())) > len(list(outline.parameters())):
        # The library leaves two weights untied if the checkpoint's differ.
        if keys.get("tie_word_embeddings"):
            raise InputError("model.config.tie_word_embeddings cannot tie two layers whose weights differ.")
        model.config.tie_word_embeddings = False


def _refuse_untrained_body(name: str, model: Any, new: list[str], resized: dict[str, Any]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    body = set(map(id, heads.body_parameters(model).values()))
    in_layers = {id(each) for layer in layers_of(model) for each in layer.parameters()}
    for key in new:
        # Version 4 names a resized weight as the checkpoint does.
        weight = weights.get(key, weights.get(f"{model.base_model_prefix}.{key}"))
        if key in resized and id(weight) in body:
            theirs, ours = map(tuple, resized[key])
            raise InputError(f"model.pretrained={name} has a {key} of shape {theirs}, but model.config needs {ours}.")
        if id(weight) in in_layers:
            raise InputError(
                f"model.pretrained={name} lacks {key}, which would be left random. model.layers can remove layers, but "
                "not add any."
            )
