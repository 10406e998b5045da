"""Which of an architecture's heads a task needs, and fitting a checkpoint's own to the data's classes."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import nn

from ipu_core.config import InputError
from ipu_core.hugging_face import imported, refusing

HEAD = "ipu_core_head"  # The key of a run's config.json that holds one of these names.
IMAGE, SEQUENCE, TOKEN, CAUSAL, MASKED = HEADS = (
    "ImageClassification",
    "SequenceClassification",
    "TokenClassification",
    "CausalLM",
    "MaskedLM",
)
_OF_TOKENS = {"next_token": CAUSAL, "masked_token": MASKED, "token_class": TOKEN}
_ROUNDING = 1e-5  # As a share of the largest logit.
_PROBLEMS = {"class": "single_label_classification", "labels": "multi_label_classification", "number": "regression"}
_MAPPINGS = {
    IMAGE: "IMAGE_CLASSIFICATION",
    SEQUENCE: "SEQUENCE_CLASSIFICATION",
    TOKEN: "TOKEN_CLASSIFICATION",
    CAUSAL: "CAUSAL_LM",
    MASKED: "MASKED_LM",
}
_USES = {
    IMAGE: "images",
    SEQUENCE: "classifying texts",
    TOKEN: "task=token_classification",
    CAUSAL: "task=language_model",
    MASKED: "task=masked_language_model",
}


def is_ours(model: Any) -> bool:
    """Whether we built this `transformers` model."""
    return hasattr(getattr(model, "config", None), HEAD)


def auto_class(head: str) -> Any:
    return getattr(imported(), f"AutoModelFor{head}")


def has_head(config: Any, head: str) -> bool:
    mapping = getattr(imported(), f"MODEL_FOR_{_MAPPINGS[head]}_MAPPING")
    return type(config) in mapping or f"AutoModelFor{head}" in (getattr(config, "auto_map", None) or ())


def head_for(config: Any, target_kind: str | None, has_images: bool | None, has_classes: bool) -> str:
    """`has_images` is None for a user's own Dataset, and `target_kind` for a user's own task."""
    if target_kind in _OF_TOKENS:
        head = _OF_TOKENS[target_kind]
    elif has_images or (has_images is None and has_head(config, IMAGE)):
        head = IMAGE
    elif target_kind or has_classes:
        head = SEQUENCE
    else:
        head = MASKED if has_head(config, MASKED) else CAUSAL
    if not has_head(config, head):
        others = ", ".join(_USES[each] for each in HEADS if has_head(config, each)) or "none of our tasks"
        raise InputError(f"A {config.model_type} model has no head for {_USES[head]}. It suits {others}.")
    is_encoder = has_head(config, MASKED) and not config.is_encoder_decoder
    if head == CAUSAL and is_encoder and not getattr(config, "is_decoder", False):
        raise InputError(
            f"A {config.model_type} model sees the tokens that it would have to predict. Use "
            "task=masked_language_model, or model.config.is_decoder=true where the model has that key."
        )
    return head


def refuse_seeing_ahead(model: Any) -> None:
    """The library offers a causal head on some models that attend both ways, whose loss would fall to nothing."""
    if getattr(model.config, HEAD) != CAUSAL:
        return

    def earlier_logits(last: int) -> torch.Tensor:
        ids = torch.tensor([[5, 6, 7, last]]) % len(model.get_input_embeddings().weight)
        with torch.random.fork_rng(devices=[]), torch.no_grad():  # So that both have the same dropout.
            return model(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"][0, :-1]

    with refusing(f"This {model.config.model_type} model cannot run"):
        first, second = earlier_logits(8), earlier_logits(9)
    if (first - second).abs().max() > _ROUNDING * first.abs().max():
        raise InputError(
            f"This {model.config.model_type} model sees the tokens that it would have to predict, so it cannot train "
            "with task=language_model."
        )


def name_outputs(config: Any, target_kind: str | None, classes: Sequence[str]) -> None:
    names = ["value"] if target_kind == "number" else list(classes)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = _PROBLEMS.get(target_kind or "")


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in sorted(config.id2label)]


def output_layers(model: Any) -> list[nn.Linear]:
    """The layers that give a classifier's logits. Their mean is taken if there are two, as in a distilled model."""
    body = set() if model.base_model is model else set(model.base_model.modules())
    linear = [each for each in model.modules() if isinstance(each, nn.Linear) and each not in body]
    last = [each for each in linear if each.out_features == model.config.num_labels]
    return last if "WithTeacher" in type(model).__name__ else last[-1:]


def body_parameters(model: Any) -> dict[str, nn.Parameter]:
    """By their names in the body. Remote code may not name one, and then all but a classifier's last layer counts."""
    head = {id(each) for layer in output_layers(model) for each in layer.parameters()}
    return {name: each for name, each in model.base_model.named_parameters() if id(each) not in head}


def reuse_head(model: Any, had: list[str]) -> str:
    """The checkpoint's head has as many outputs as the data has classes. Returns a note for the plan."""
    classes, layers = labels_of(model.config), output_layers(model)
    if had == classes:
        return "its own head"
    ours, theirs = ([name.lower() for name in names] for names in (classes, had))
    if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours) or not layers:
        return "its own head, as the classes are as many, though their names differ"
    order = [theirs.index(name) for name in ours]
    with torch.no_grad():
        for parameter in (each for layer in layers for each in layer.parameters()):
            parameter.copy_(parameter[order])
    return "its own head, reordered by class name"
