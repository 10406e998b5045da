"""The ViT of `transformers` with our ViT's weights. It has fused attention, which ours as a plain module lacks."""

from __future__ import annotations

import re

from torch import nn

from .workloads import CLASSES, Workload

_THEIR_NAMES = {
    r"^embedding\.class_token": "vit.embeddings.cls_token",
    r"^embedding\.positions": "vit.embeddings.position_embeddings",
    r"^embedding\.": "vit.embeddings.patch_embeddings.",
    r"^layers": "vit.layers",
    r"attention\.(q|k|v|o)[a-z]+": r"attention.\1_proj",
    r"attention_norm": "layernorm_before",
    r"mlp_norm": "layernorm_after",
    r"mlp\.0": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
    r"^head\.norm": "vit.layernorm",
    r"^head\.": "",
}


def stock_vit(workload: Workload, ours: nn.Module, attention: str | None = None) -> nn.Module:
    import transformers

    sizes = workload.arguments
    config = transformers.ViTConfig(
        num_hidden_layers=sizes["layers"],
        hidden_size=sizes["width"],
        num_attention_heads=sizes["heads"],
        intermediate_size=sizes["mlp_width"],
        patch_size=sizes["patch_size"],
        image_size=workload.image_size,
        num_channels=workload.channels,
        num_labels=CLASSES,
        layer_norm_eps=ours.head.norm.eps,
    )
    model = transformers.AutoModelForImageClassification.from_config(config, attn_implementation=attention)
    model.load_state_dict({_their_name(name): value for name, value in ours.state_dict().items()})
    return model


def _their_name(name: str) -> str:
    for ours, theirs in _THEIR_NAMES.items():
        name = re.sub(ours, theirs, name)
    return name
