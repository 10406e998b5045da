"""What `make bench` trains: a model, its images and its batch, spelt both for a plain program and for our config."""

from __future__ import annotations

from typing import Any, NamedTuple

RATE, DECAY = 1e-4, 0.01  # AdamW's. At this rate a few steps move the loss, and many do not drive it to zero.
CLASSES = 10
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
            "ipu.micro_batch": self.micro_batch,
            "ipu.gradient_accumulation": self.accumulation,
            "optimizer.lr": RATE,
            "optimizer.weight_decay": DECAY,
            "schedule": "constant",
            "device": "cpu",
        }
        return [f"{key}={value}" for key, value in keys.items()]


# Without dropout, whose masks would differ between frameworks, so that the losses can be compared.
_B16 = {"layers": 12, "width": 768, "heads": 12, "mlp_width": 3072, "patch_size": 16, "dropout": 0.0}
WORKLOADS = {
    "cnn-16": Workload("cnn", "CNN", {}, 1, 28, 16),
    "cnn-64x8": Workload("cnn", "CNN", {}, 1, 28, 64, 8),
    "resnet8-32": Workload("resnet", "ResNet", {"layers": 8}, 3, 32, 32),
    "resnet20-32": Workload("resnet", "ResNet", {"layers": 20}, 3, 32, 32),
    "vit-8x16": Workload("vit", "ViT", {}, 1, 28, 8, 16, "pipeline4"),
    "vit_b16-2x8": Workload("vit_b16", "ViT", _B16, 3, 224, 2, 8),
}
