"""What `make bench` trains: a model, its data and its batch, spelt both for a plain program and for our config."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

RATE, DECAY = 1e-4, 0.01  # AdamW's. At this rate a few steps move the loss, and many do not drive it to zero.
CLASSES = 10
BATCHES = 2  # They are trained on in turn.
MEAN, STD = 0.5, 0.25


class Workload(NamedTuple):
    option: str  # Of the `model` group.
    model: str  # The class in `ipu_core.models`.
    arguments: dict[str, Any]
    channels: int
    image_size: int
    micro_batch: int
    accumulation: int = 1
    layout: str = "single"
    has_stock_model: bool = False  # Whether the peers train the ViT of `transformers` in place of ours.

    @property
    def batch(self) -> int:
        return self.micro_batch * self.accumulation

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {"channels": self.channels, "image_size": self.image_size, "classes": CLASSES, **self.arguments}

    def overrides(self, samples: int) -> list[str]:
        keys = {
            "model": self.option,
            **{f"model.{name}": value for name, value in self.arguments.items()},
            "data": "synthetic",
            "data.channels": self.channels,
            "data.image_size": self.image_size,
            "data.train_samples": samples,
            "data.val_samples": 16,
            "ipu": self.layout,
        }
        return _overrides(self, keys)


class TextWorkload(NamedTuple):
    option: str  # Of the `model` group, and the architecture's name in `transformers`.
    task: str
    layers: int
    config: dict[str, Any]  # Keys of the `transformers` config.
    vocabulary: int
    length: int
    micro_batch: int
    accumulation: int = 1

    @property
    def batch(self) -> int:
        return self.micro_batch * self.accumulation

    @property
    def is_language_model(self) -> bool:
        return self.task == "language_model"

    def overrides(self, samples: int) -> list[str]:
        keys = {
            "model": self.option,
            "model.layers": self.layers,
            **{f"++model.config.{name}": value for name, value in self.config.items()},
            "task": self.task,
            "data": "own",
            "data._target_": "benchmarks.texts.Rows",
            "+data.samples": samples,
            "+data.length": self.length,
            "+data.vocabulary": self.vocabulary,
            "+data.classes": "null" if self.is_language_model else CLASSES,
        }
        return _overrides(self, keys)


AnyWorkload = Union[Workload, TextWorkload]


def _overrides(workload: AnyWorkload, own: dict[str, Any]) -> list[str]:
    keys = {
        **own,
        "ipu.micro_batch": workload.micro_batch,
        "ipu.gradient_accumulation": workload.accumulation,
        "optimizer.lr": RATE,
        "optimizer.weight_decay": DECAY,
        "schedule": "constant",
        "device": "cpu",
    }
    return [f"{key}={value}" for key, value in keys.items()]


# Without dropout, whose masks would differ between frameworks, so that the losses can be compared.
_B16 = {"layers": 12, "width": 768, "heads": 12, "mlp_width": 3072, "patch_size": 16, "dropout": 0.0}
_GPT2 = {"activation_function": "gelu_pytorch_tanh", "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
# Twice the width of `model=gpt2`, with heads of the same size.
_SMALL_GPT2 = {**_GPT2, "n_embd": 128, "n_head": 4, "n_positions": 128}
_DISTILGPT2 = {**_GPT2, "n_embd": 768, "n_head": 12, "n_positions": 1024}
_MINILM = {
    "hidden_size": 384,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
    "max_position_embeddings": 512,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
IMAGE_WORKLOADS = {
    "cnn-16": Workload("cnn", "CNN", {}, 1, 28, 16),
    "cnn-64x8": Workload("cnn", "CNN", {}, 1, 28, 64, 8),
    "resnet8-32": Workload("resnet", "ResNet", {"layers": 8}, 3, 32, 32),
    "resnet20-32": Workload("resnet", "ResNet", {"layers": 20}, 3, 32, 32),
    "vit-8x16": Workload("vit", "ViT", {}, 1, 28, 8, 16, "pipeline4"),
    "vit_b16-2x8": Workload("vit_b16", "ViT", _B16, 3, 224, 2, 8, has_stock_model=True),
}
TEXT_WORKLOADS = {
    # The vocabulary is that of `data=text`'s default tokenizer.
    "gpt2-8x4": TextWorkload("gpt2", "language_model", 4, _SMALL_GPT2, 2048, 128, 8, 4),
    "bert-8x2": TextWorkload("bert", "classification", 6, _MINILM, 30522, 64, 8, 2),
    "gpt2-50k-8x4": TextWorkload("gpt2", "language_model", 4, _SMALL_GPT2, 50257, 128, 8, 4),
    # A small published model with GPT-2's vocabulary, at `Trainer`'s default batch and `data=text`'s default length.
    "distilgpt2-8": TextWorkload("gpt2", "language_model", 6, _DISTILGPT2, 50257, 128, 8),
}
WORKLOADS: dict[str, AnyWorkload] = {**IMAGE_WORKLOADS, **TEXT_WORKLOADS}
