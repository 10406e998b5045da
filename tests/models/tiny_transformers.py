"""Tiny random models of `transformers`, of any architecture, saved as a checkpoint would be."""

import torch
from corpus import table_keys, transformers, write_tokenizer
from helpers import Run

IMAGES, TEXTS, CAUSAL, MASKED = "ImageClassification", "SequenceClassification", "CausalLM", "MaskedLM"
LAYOUT = ["ipu.stages=2", "ipu.micro_batch=2", "ipu.gradient_accumulation=8", "device=cpu"]
PICTURES = ["data=synthetic", "data.classes=3", "data.train_samples=48", "data.val_samples=5", "data.image_size=32"]
RATE = 0.02
RECIPE = ["epochs=1", "optimizer=plain_sgd", f"optimizer.lr={RATE}", "optimizer.weight_decay=0", "schedule=constant"]

_WIDTHS = "hidden_size intermediate_size embedding_size ffn_dim hidden_dim word_embed_proj_dim d_ff dff d_inner"
_WIDTHS += " encoder_ffn_dim decoder_ffn_dim ffn_hidden_size pooler_hidden_size moe_intermediate_size"
_COUNTS = "num_hidden_layers decoder_layers num_decoder_layers num_attention_heads decoder_attention_heads"
_COUNTS += " num_key_value_heads num_experts_per_tok"
# Each architecture takes those of these keys that it has.
_OF_TEXT = {
    **dict.fromkeys([*_WIDTHS.split(), "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(_COUNTS.split(), 2),
    "head_dim": 16,
    "d_kv": 16,
    "rotary_dim": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "sliding_window": 4,
    "vocab_size": 300,
    "max_position_embeddings": 40,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "cls_token_id": 1,
    "sep_token_id": 2,
}
_OF_IMAGES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [2, 1]}
_FOUR_STAGES = {"hidden_sizes": [8] * 4, "depths": [1, 1, 2, 1]}
_WINDOWS = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
# None leaves a key to the architecture.
_OWN = {
    "bit": {"embedding_size": 8, "num_groups": 2, "hidden_sizes": [32, 32], "depths": [2, 1]},
    "codegen": {"n_head": 4},
    "convnext": {"num_stages": 2, "patch_size": 4, **_STAGES},
    "deberta-v2": {"position_buckets": 8, **_RELATIVE},
    "falcon": {"head_dim": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16},
    "modernbert": {"local_attention": 4, "sliding_window": None},
    "mpnet": {"pad_token_id": 1},  # Its embeddings take this for granted.
    "poolformer": {"patch_size": None, **_FOUR_STAGES},
    "regnet": {"groups_width": 4, "embedding_size": 8, **_STAGES},
    "resnet": {"embedding_size": 4, **_STAGES},
    "segformer": {"num_attention_heads": [1] * 4, **_FOUR_STAGES},
    "swin": {"hidden_size": None, "num_layers": None, **_WINDOWS},
    "t5": {"decoder_start_token_id": 0},
    "xlnet": {"d_head": 16, "max_position_embeddings": None},
}


def tiny_model(model_type, head, **changes):
    """With no dropout, and weights large enough for attention to matter."""
    usual = transformers.AutoConfig.for_model(model_type)
    known = {*usual.to_dict(), *usual.attribute_map, "pad_token_id"}
    small = _OF_IMAGES if head == IMAGES else _OF_TEXT
    keys = {usual.attribute_map.get(name, name): value for name, value in small.items() if name in known}
    keys = {**keys, **_OWN.get(model_type, {}), **({"num_labels": 3} if head in (IMAGES, TEXTS) else {}), **changes}
    config = transformers.AutoConfig.for_model(model_type, **{k: v for k, v in keys.items() if v is not None})
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(1)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation="eager")


def checkpoint(folder, model_type, head, **changes):
    """Writes folder/model. Returns the model, and its tokenizer if it has one."""
    model = tiny_model(model_type, head, **changes)
    model.save_pretrained(folder / "model")
    return model, None if head == IMAGES else write_tokenizer(folder / "model", head != CAUSAL)


def keys_for(folder, head):
    """Three steps of SGD on two stages, from folder/model."""
    tasks = {TEXTS: "data.target=label", CAUSAL: "task=language_model", MASKED: "task=masked_language_model"}
    data = PICTURES if head == IMAGES else [*table_keys(folder), "data.packing=false", tasks[head]]
    return ["model=hf", f"model.pretrained={folder / 'model'}", *data, *LAYOUT, *RECIPE]


def fine_tune(folder, head, *overrides, name="run"):
    return Run(folder / name, *keys_for(folder, head), *overrides)
