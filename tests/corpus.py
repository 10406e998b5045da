"""Small texts, and tiny checkpoints that come with a tokenizer."""

import csv
import json

import numpy as np
import pytest
import torch

from ipu_core.data.texts.tokenizer import fitted_files

transformers = pytest.importorskip("transformers")
pytest.importorskip("pyarrow")

WORDS = {
    "O": ["the", "a", "of", "went", "saw", "and", "café", "quickly"],
    "PER": ["Ada", "Lovelace"],
    "LOC": ["Oslo", "Zanzibar"],
}
LENGTH = 24
_SHARED = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 40}


def records(count, seed):
    """Texts of very uneven lengths. The first is longer than a row."""
    random, made = np.random.RandomState(seed), []
    for row in range(count):
        kinds = random.choice(list(WORDS), random.randint(1, 7) if row else 30, p=[0.5, 0.3, 0.2]).tolist()
        words = [str(random.choice(WORDS[kind])) for kind in kinds]
        tags = [x if x == "O" else f"{'I' if x == before else 'B'}-{x}" for x, before in zip(kinds, ["", *kinds])]
        made.append(
            {"text": " ".join(words), "words": words, "tags": tags, "label": "abc"[row % 3], "size": len(words)}
        )
    return made


TRAIN, VAL = records(48, 0), records(13, 1)


def write_table(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path


def table_keys(folder):
    files = (write_table(folder / f"{name}.jsonl", rows) for name, rows in (("train", TRAIN), ("val", VAL)))
    return ["data=text", *map("data.{}={}".format, ("root", "val_file"), files), f"data.sequence_length={LENGTH}"]


def write_tokenizer(folder, has_frame=True):
    folder.mkdir(exist_ok=True)
    for name, content in fitted_files("bpe", 300, (row["text"] for row in TRAIN), has_frame).items():
        (folder / name).write_bytes(content)
    return transformers.AutoTokenizer.from_pretrained(folder)


def checkpoint(folder, model_type, head, **keys):
    """Returns the model and the tokenizer that were saved there."""
    tokenizer = write_tokenizer(folder, head != "CausalLM")
    sizes = {**_SIZES, **({} if model_type == "gpt2" else {"intermediate_size": 32})}
    config = transformers.AutoConfig.for_model(model_type, **_SHARED, **sizes, **keys)
    for name in (name for name, value in config.to_dict().items() if "drop" in name and isinstance(value, float)):
        setattr(config, name, 0.0)
    torch.manual_seed(1)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    model.save_pretrained(folder)
    return model, tokenizer
