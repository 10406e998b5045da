"""`model.freeze` and `model.lora`: training a part of a pretrained model."""

from __future__ import annotations

from typing import Any, Mapping

from torch import nn

from ipu_core.config import InputError
from ipu_core.hugging_face import imported, refusing

from ..structure import layers_of
from . import heads


def choose_trained(model: Any, freeze: bool, lora: Mapping[str, Any]) -> list[str]:
    """Returns notes for the plan. With LoRA, a classifier's head is trained too, and a language model's is not."""
    rank = lora.get("rank")
    if not freeze and not rank:
        return []
    is_classifier = getattr(model.config, heads.HEAD) not in (heads.CAUSAL, heads.MASKED)
    trained = _head_parameters(model) if freeze or is_classifier else []
    if rank:
        _add_adapters(model, rank, lora)
        trained += [each for name, each in model.named_parameters() if ".lora_" in name]
    if not trained:
        raise InputError("model.freeze leaves nothing to train, as the head is tied to the embedding. Use model.lora.")
    model.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_(True)
    for module in model.base_model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()  # Its statistics are frozen with it.
    count, total = (sum(each.numel() for each in some) for some in (trained, model.parameters()))
    return [f"{f'LoRA of rank {rank}' if rank else 'the head alone'}: {count:,} of {total:,} weights are trained"]


def merge_adapters(model: Any) -> bool:
    """Leave the plain architecture, with each adapter added into its weight. Returns whether it had any."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "lora_A"):
                child.merge()
                setattr(parent, name, child.get_base_layer())
    return vars(model).pop("peft_config", None) is not None


def _head_parameters(model: Any) -> list[nn.Parameter]:
    """A pooler counts as the head, since many checkpoints lack it."""
    body = {id(each) for name, each in heads.body_parameters(model).items() if not name.startswith("pooler.")}
    return [each for each in model.parameters() if id(each) not in body]


def _add_adapters(model: Any, rank: int, lora: Mapping[str, Any]) -> None:
    peft, transposed = imported("peft"), imported("transformers.pytorch_utils").Conv1D
    in_layers = {each for layer in layers_of(model) for each in layer.modules()}
    dense = {
        name: each
        for name, each in model.named_modules()
        if each in in_layers and isinstance(each, (nn.Linear, transposed))
    }
    if not dense:
        raise InputError(f"model.lora adapts dense layers, and a {model.config.model_type} has none. Use model.freeze.")
    targets = lora.get("targets")
    for target in targets or ():
        if not any(name.endswith(f".{target}") for name in dense):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in dense}))
            raise InputError(f"model.lora.targets has {target}, but the dense layers of this model are: {known}.")
    chosen = [name for name in dense if not targets or name.endswith(tuple(f".{each}" for each in targets))]
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=lora.get("alpha") or rank,
        lora_dropout=lora.get("dropout") or 0.0,
        target_modules=chosen,
        fan_in_fan_out=isinstance(dense[chosen[0]], transposed),
    )
    with refusing("peft cannot add model.lora to this model"):
        peft.inject_adapter_in_model(settings, model)
