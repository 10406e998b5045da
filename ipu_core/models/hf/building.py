"""The targets of `model=hf`, `model=bert` and `model=gpt2`. Each gives the model, and notes for the plan."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from ipu_core import processes
from ipu_core.config import InputError
from ipu_core.config.limits import check_memory
from ipu_core.hugging_face import imported, refusing

from ..text import check_sizes
from . import architecture, heads, images, loading, tuning


class Request(NamedTuple):
    """What the run needs of the model."""

    target_kind: str | None
    classes: Sequence[str]
    sizes: Mapping[str, Any]  # The data's `model_arguments`.
    needs_weights: bool = True  # Not if a run's will replace them, or only shapes matter.


def pretrained(
    request: Request,
    pretrained: str,
    config: Mapping[str, Any],
    layers: int | None,
    freeze: bool,
    lora: Mapping[str, Any],
    trust_remote_code: bool,
    run_folder: Path | None = None,
    **_: Any,  # `normalization` is settled before the data is built.
) -> tuple[Any, list[str]]:
    saved = architecture.saved(run_folder, trust_remote_code)
    theirs = saved or architecture.published(pretrained, trust_remote_code)
    ours = architecture.overridden(copy.deepcopy(theirs), config, layers)
    if not saved:
        _choose_head(ours, request, config)
    outline = _checked_outline(ours, request, trust_remote_code)
    fitted = ours if saved else images.fitted_config(ours, outline, request.sizes)
    if request.needs_weights:
        model, notes = loading.load(pretrained, ours, heads.labels_of(theirs), trust_remote_code)
        if fitted is not ours:
            original, model = model, _untrained(fitted, trust_remote_code)
            notes += images.copy_fitted(original, model)
        loading.match_reopened(model, outline, config)
        model.train()  # `from_pretrained` leaves it in evaluation mode.
        if processes.across_stages().rank == 0:  # It reads every weight, which once in a pipeline is enough.
            heads.refuse_seeing_ahead(model)
    else:
        model, notes = _untrained(fitted, trust_remote_code), []
    return model, notes + tuning.choose_trained(model, freeze, lora)


def bert(
    request: Request, config: Mapping[str, Any], layers: int, run_folder: Path | None = None
) -> tuple[Any, list[str]]:
    return _from_scratch(imported().BertConfig(), request, config, layers, run_folder), []


def gpt2(
    request: Request, config: Mapping[str, Any], layers: int, run_folder: Path | None = None
) -> tuple[Any, list[str]]:
    return _from_scratch(imported().GPT2Config(), request, config, layers, run_folder), []


def _from_scratch(usual: Any, request: Request, keys: Mapping[str, Any], layers: int, run_folder: Path | None) -> Any:
    saved = architecture.saved(run_folder, trust_remote_code=False)
    config = architecture.overridden(
        saved or usual, {**({} if saved else _of_data(usual, request, keys)), **keys}, layers
    )
    if not saved:
        _choose_head(config, request, keys)
    _checked_outline(config, request, trust_remote_code=False)
    return _untrained(config, trust_remote_code=False)


def _of_data(config: Any, request: Request, keys: Mapping[str, Any]) -> dict[str, Any]:
    sizes = request.sizes
    values = {f"{name}_token_id": sizes.get("special_tokens", {}).get(name) for name in ("pad", "bos", "eos")}
    for key, size in (("vocab_size", "vocabulary_size"), ("max_position_embeddings", "sequence_length")):
        if size in sizes:
            values[key] = sizes[size]
        elif not architecture.has_key(config, keys, key):
            raise InputError(
                f"model={config.model_type} reads text. Use data=text or data=text_mini or, for a Dataset of token "
                f"ids, set model.config.{key}."
            )
    return {key: value for key, value in values.items() if hasattr(config, key)}


def _choose_head(config: Any, request: Request, keys: Mapping[str, Any]) -> None:
    sizes, kind = request.sizes, request.target_kind
    has_images = True if "image_size" in sizes else False if "sequence_length" in sizes else None
    head = heads.head_for(config, kind, has_images, bool(request.classes) or "num_labels" in keys)
    config.update({heads.HEAD: head, "return_dict": True})
    if head not in (heads.CAUSAL, heads.MASKED) and (request.classes or kind == "number"):
        heads.name_outputs(config, kind, request.classes)
    if keys.get("num_labels", config.num_labels) != config.num_labels:
        raise InputError(f"model.config.num_labels={keys['num_labels']}, but the data needs {config.num_labels}.")
    text = config.get_text_config()
    if head == heads.SEQUENCE and getattr(text, "pad_token_id", None) is None:
        # A decoder finds a text's last token by this.
        special = sizes.get("special_tokens", {})
        known = (special.get("pad"), special.get("eos"), getattr(text, "eos_token_id", None))
        text.pad_token_id = next((each for each in known if isinstance(each, int)), None)


def _checked_outline(config: Any, request: Request, trust_remote_code: bool) -> Any:
    """The model without weights, checked against the data and the machine before any are fetched or made."""
    with torch.device("meta"):
        model = _untrained(copy.deepcopy(config), trust_remote_code)
    check_sizes(model, request.sizes)
    if not torch.empty(0).is_meta:  # A dry run allocates nothing.
        size = 4 * sum(each.numel() for each in model.parameters())
        check_memory(size, "This model", "Use a smaller one. `ipu-core plan` needs no such memory.")
    return model


def _untrained(config: Any, trust_remote_code: bool) -> Any:
    head = getattr(config, heads.HEAD, None)
    if head not in heads.HEADS:
        raise InputError(f"The run's {architecture.FOLDER}/config.json is damaged: it does not name the head.")
    with refusing(f"transformers cannot build this {config.model_type} model"):
        return heads.auto_class(head).from_config(config, **loading.options(trust_remote_code))
