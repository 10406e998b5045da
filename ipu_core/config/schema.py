"""Every key, with its type and range. The values, and what each key means, are in conf/."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from .data_keys import DATA_TARGETS
from .rules import (
    BELOW_ONE,
    FLAG,
    NOT_NEGATIVE,
    NULL,
    POSITIVE,
    SHARE,
    Rule,
    key,
    list_of,
    one_of,
    whole,
)


@dataclass(frozen=True)
class Component:
    """Something built by calling `target` with `arguments`, and with what the run supplies."""

    group: str
    target: str
    arguments: dict[str, Any]


def _component() -> Any:
    return dataclasses.field(metadata={"component": True})


def _section(schema: type) -> Any:
    return dataclasses.field(metadata={"section": schema})


TENSORFLOW = "ipu_core.trainers.TensorFlowTrainer"

_DTYPE = one_of("float32", "float16")
_ADAM = {"lr": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE, "betas": list_of(BELOW_ONE, 2), "eps": POSITIVE}

# The keys of each of our own `_target_`s, by group. Anyone else's target checks its own arguments.
TARGETS: dict[str, dict[str, dict[str, Rule]]] = {
    "model": {
        "ipu_core.models.CNN": {},
        "ipu_core.models.LeakyCNN": {},
        "ipu_core.models.ResNet": {"layers": whole(1)},
        "ipu_core.models.ViT": {
            "layers": whole(1),
            "width": whole(1),
            "heads": whole(1),
            "mlp_width": whole(1),
            "patch_size": whole(1) | NULL,
            "dropout": BELOW_ONE,
        },
    },
    "data": DATA_TARGETS,
    "trainer": {"ipu_core.trainers.PopTorchTrainer": {}, "ipu_core.trainers.LightningTrainer": {}, TENSORFLOW: {}},
    "optimizer": {
        "ipu_core.optimizers.adam": _ADAM,
        "ipu_core.optimizers.adamw": _ADAM,
        "ipu_core.optimizers.lamb": _ADAM,
        "ipu_core.optimizers.sgd": {"lr": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE, "momentum": BELOW_ONE},
    },
}


@dataclass(frozen=True)
class Ipu:
    micro_batch: int = key(whole(1))
    gradient_accumulation: int = key(whole(1))
    device_iterations: int = key(whole(1))
    replicas: int = key(whole(1))
    stages: int = key(whole(1))
    layers_per_ipu: str | list[int] = key(one_of("auto") | list_of(whole(0)))
    async_loading: bool = key(FLAG)

    @property
    def global_batch(self) -> int:
        """Samples in one weight update."""
        return self.micro_batch * self.gradient_accumulation * self.replicas

    @property
    def combined_batch(self) -> int:
        """Samples in one call."""
        return self.global_batch * self.device_iterations

    @property
    def ipus(self) -> int:
        return self.stages * self.replicas

    @property
    def evaluation_iterations(self) -> int:
        """Inference cannot accumulate, and needs a device iteration for each stage to fill its pipeline."""
        return max(self.stages, self.gradient_accumulation)


@dataclass(frozen=True)
class Precision:
    compute: str = key(_DTYPE)
    weights: str = key(_DTYPE)
    accumulators: str = key(_DTYPE)
    momentum: str = key(_DTYPE)
    stochastic_rounding: bool = key(FLAG)
    partials: str = key(one_of("float", "half"))
    loss_scale: float | str = key(POSITIVE | one_of("auto"))
    exceptions: bool = key(FLAG)


@dataclass(frozen=True)
class Schedule:
    decay: str = key(one_of("cosine", "linear", "constant"))
    warmup_steps: int = key(whole(0))
    total_steps: int | None = key(whole(1) | NULL)


@dataclass(frozen=True)
class Logger:
    progress: str = key(one_of("auto", "bar", "lines"))


@dataclass(frozen=True)
class Require:
    min_val_accuracy: float | None = key(SHARE | NULL)
    max_val_loss: float | None = key(NOT_NEGATIVE | NULL)


@dataclass(frozen=True)
class Config:
    model: Component = _component()
    data: Component = _component()
    ipu: Ipu = _section(Ipu)
    precision: Precision = _section(Precision)
    trainer: Component = _component()
    optimizer: Component = _component()
    schedule: Schedule = _section(Schedule)
    logger: Logger = _section(Logger)
    require: Require = _section(Require)
    seed: int = key(whole(0, 2**32 - 1))
    epochs: int = key(whole(1))
    max_steps: int | None = key(whole(1) | NULL)
    device: str = key(one_of("auto", "ipu", "cuda", "cpu"))
