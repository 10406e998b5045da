"""Tiny random models of `transformers`, saved as a checkpoint would be."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY, LENGTH, PAD = 300, 12, 1
_TEXT = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40,
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENCODER = {**_TEXT, **_SIZES, "intermediate_size": 32}
_GROUPED = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 8}
_PATCHES = {**_SIZES, "intermediate_size": 32, "image_size": 16, "patch_size": 8}
ENCODERS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "distilbert": {**_TEXT, **_SIZES, "hidden_dim": 32},
    "albert": {**_ENCODER, "embedding_size": 8},
    "camembert": _ENCODER,
    "electra": {**_ENCODER, "embedding_size": 8},
    "mpnet": _ENCODER,
    "xlm-roberta": _ENCODER,
}
DECODERS = {
    "gpt2": {**_TEXT, **_SIZES},
    "llama": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": 3},
    "gpt_neox": _ENCODER,
    "mistral": {**_GROUPED, "sliding_window": 3},
    "opt": {**_TEXT, **_SIZES, "ffn_dim": 32, "word_embed_proj_dim": 16},
    "phi": _ENCODER,
    "qwen2": _GROUPED,
}
VISION = {
    "vit": _PATCHES,
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1], "layer_type": "basic"},
    "dinov2": _PATCHES,
    "convnext": {"hidden_sizes": [8, 16], "depths": [2, 2], "num_stages": 2},
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "mobilenet_v2": {"image_size": 16, "depth_multiplier": 0.1, "finegrained_output": False, "output_stride": 8},
}


def tiny_config(model_type, sizes=None, **changes):
    """With no dropout, and weights large enough for attention to matter."""
    sizes = sizes or {**ENCODERS, **DECODERS, **VISION}[model_type]
    config = transformers.AutoConfig.for_model(model_type, **{"initializer_range": 0.2, **sizes, **changes})
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def tiny_model(model_type, head, sizes=None, **changes):
    torch.manual_seed(1)
    config = tiny_config(model_type, sizes, **changes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation="eager")
