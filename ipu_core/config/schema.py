"""Every key, with its type and range. The values, and what each key means, are in conf/."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .data_keys import DATA_TARGETS
from .format_rules import ANY_FORMAT, LAYER_FORMATS, SCALAR_FORMAT
from .logger_keys import Logger
from .rules import (
    BELOW_ONE,
    FLAG,
    NOT_NEGATIVE,
    NULL,
    POSITIVE,
    SHARE,
    TEXT,
    Rule,
    group_of,
    key,
    list_of,
    map_of,
    number,
    one_of,
    whole,
)
from .score_names import score_name
from .task_keys import CLASSIFICATION, METRICS, TASK_TARGETS, is_plain_metric, named_metrics


@dataclass(frozen=True)
class Component:
    """Something built by calling `target` with `arguments`, and with what the run supplies."""

    group: str
    target: str
    arguments: dict[str, Any]
    run_folder: Path | None = dataclasses.field(default=None, compare=False)  # Of the run that is being reopened.

    @property
    def is_ours(self) -> bool:
        """Whether we build it, from plain values alone."""
        if self.group.startswith("task.metrics."):
            return is_plain_metric(self.target, self.arguments)
        return self.target in TARGETS.get(self.group, ())

    def __str__(self) -> str:
        return f"{self.group}._target_={self.target}"


def _component(absent_means: str | None = None) -> Any:
    return dataclasses.field(metadata={"component": True, "absent_means": absent_means})


def _components() -> Any:
    return dataclasses.field(metadata={"components": True})


def _section(schema: type) -> Any:
    return dataclasses.field(metadata={"section": schema})


TENSORFLOW = "ipu_core.trainers.TensorFlowTrainer"
LIGHTNING = "ipu_core.trainers.LightningTrainer"
OWN_OPTIMIZER = "ipu_core.optimizers.own"
CNN = "ipu_core.models.CNN"
MLP = "ipu_core.models.MLP"
VIT = "ipu_core.models.ViT"
HF = "ipu_core.models.hf.pretrained"
TRANSFORMERS = (HF, "ipu_core.models.hf.bert", "ipu_core.models.hf.gpt2")

_SIZE = whole(1, 2**18)
_BATCH = whole(1, 2**20)
_PROPORTION = number("above 0 and at most 1", lambda value: 0 < value <= 1)
_UPDATE = {"lr": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE, "decay_1d": FLAG.absent_means(True)}
_MOMENTS = {"betas": list_of(BELOW_ONE, 2), "eps": POSITIVE}
_BOUNDS = (map_of(number() | NULL, "scores", TEXT.accepts) | NULL).absent_means(None)
_CLIPPING = {"max_grad_norm": (POSITIVE | NULL).absent_means(None)}
_ARCHITECTURE = Rule("a group of keys", lambda value: isinstance(value, dict))  # The library checks them.
_LORA = {
    "rank": whole(1, 4096) | NULL,
    "alpha": POSITIVE | NULL,
    "dropout": BELOW_ONE | NULL,
    "targets": list_of(TEXT) | NULL,
}

# The keys of each of our own `_target_`s, by group. Anyone else's target checks its own arguments.
TARGETS: dict[str, dict[str, dict[str, Rule]]] = {
    "model": {
        CNN: {},
        "ipu_core.models.LeakyCNN": {},
        "ipu_core.models.ResNet": {"layers": whole(1, 2000)},
        MLP: {"layers": whole(1, 256), "width": _SIZE, "dropout": BELOW_ONE},
        VIT: {
            "layers": whole(1, 256),
            "width": _SIZE,
            "heads": _SIZE,
            "mlp_width": _SIZE,
            "patch_size": whole(1, 4096) | NULL,
            "dropout": BELOW_ONE,
            "attention_dropout": BELOW_ONE.absent_means(0.0),
            "norm_eps": (POSITIVE | NULL).absent_means(None),
            "head": one_of("linear", "tanh").absent_means("linear"),
            "init": one_of("torch", "pretraining").absent_means("torch"),
            "freeze": FLAG.absent_means(False),
            "pretrained": (TEXT | NULL).absent_means(None),
            "normalization": one_of("auto", "data").absent_means("auto"),
        },
        HF: {
            "pretrained": TEXT | NULL,
            "layers": whole(1, 256) | NULL,
            "config": _ARCHITECTURE,
            "freeze": FLAG,
            "lora": group_of(_LORA),
            "trust_remote_code": FLAG,
            "normalization": one_of("auto", "data"),
        },
        **{target: {"layers": whole(1, 256), "config": _ARCHITECTURE} for target in TRANSFORMERS[1:]},
    },
    "data": DATA_TARGETS,
    "task": TASK_TARGETS,
    "trainer": {"ipu_core.trainers.PopTorchTrainer": {}, LIGHTNING: {}, TENSORFLOW: {}},
    "optimizer": {
        "ipu_core.optimizers.adam": {**_UPDATE, **_MOMENTS, **_CLIPPING},
        "ipu_core.optimizers.adamw": {**_UPDATE, **_MOMENTS, **_CLIPPING},
        # PopTorch's LAMB cannot clip, and its other optimisers always correct the bias.
        "ipu_core.optimizers.lamb": {**_UPDATE, **_MOMENTS, "bias_correction": FLAG.absent_means(True)},
        "ipu_core.optimizers.sgd": {**_UPDATE, "momentum": BELOW_ONE, **_CLIPPING},
        OWN_OPTIMIZER: {},
    },
}


@dataclass(frozen=True)
class Ipu:
    micro_batch: int = key(_BATCH)
    gradient_accumulation: int = key(_BATCH)
    device_iterations: int = key(_BATCH)
    replicas: int = key(whole(1, 2**16))
    stages: int = key(whole(1, 2**16))
    stage_processes: int = key(whole(1, 2**16).absent_means(1))
    layers_per_ipu: str | list[int] = key(one_of("auto") | list_of(whole(0)))
    async_loading: bool = key(FLAG)
    reduction: str = key(one_of("mean", "sum").absent_means("mean"))
    recomputation: str = key(one_of("stages", "layers", "half_layers").absent_means("stages"))
    optimizer_state: str = key(one_of("on_chip", "off_chip").absent_means("on_chip"))
    optimizer_sharding: bool = key(FLAG.absent_means(False))
    memory_proportion: float | list[float] | None = key((_PROPORTION | list_of(_PROPORTION) | NULL).absent_means(None))
    embedding_serialization: int = key(whole(1, 1024).absent_means(1))
    executable_cache: str | None = key((TEXT | NULL).absent_means(None))
    chip: str = key(one_of("GC200", "Bow", "C600").absent_means("GC200"))
    report: bool = key(FLAG.absent_means(False))
    strict: bool = key(FLAG.absent_means(False))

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

    @property
    def evaluation_batch(self) -> int:
        """Samples in one call of evaluation."""
        return self.micro_batch * self.replicas * self.evaluation_iterations


@dataclass(frozen=True)
class Products:
    activations: str | None = key((ANY_FORMAT | NULL).absent_means(None))
    weights: str | None = key((ANY_FORMAT | NULL).absent_means(None))
    gradients: str | None = key((ANY_FORMAT | NULL).absent_means(None))
    scaling: str = key(one_of("none", "power_of_two", "exact").absent_means("none"))
    history: int = key(whole(0, 2**16).absent_means(0))
    stochastic: str = key(one_of("all", "gradients").absent_means("all"))


@dataclass(frozen=True)
class Precision:
    compute: str = key(SCALAR_FORMAT)
    weights: str = key(SCALAR_FORMAT)
    accumulators: str = key(SCALAR_FORMAT | one_of("auto"))  # `load_config` turns auto into a format.
    momentum: str = key(SCALAR_FORMAT)
    stochastic_rounding: bool = key(FLAG)
    partials: str = key(one_of("float", "half"))
    loss_scale: float | str = key(POSITIVE | one_of("auto"))
    exceptions: bool = key(FLAG)
    layers: dict[str, str] | None = key(LAYER_FORMATS.absent_means(None), hashed=False)
    products: Products = _section(Products)


@dataclass(frozen=True)
class Schedule:
    decay: str = key(one_of("cosine", "linear", "constant", "own"))
    warmup_steps: int = key(whole(0))
    warmup_share: float | None = key((SHARE | NULL).absent_means(None))
    total_steps: int | None = key(whole(1) | NULL)


@dataclass(frozen=True)
class Checkpointing:
    every_steps: int | None = key((whole(1) | NULL).absent_means(1000))
    keep: int = key(whole(1).absent_means(3))


@dataclass(frozen=True)
class EarlyStopping:
    patience: int | None = key((whole(1) | NULL).absent_means(None))
    min_delta: float = key(NOT_NEGATIVE.absent_means(0.0))


@dataclass(frozen=True)
class Ema:
    decay: float | None = key((number("above 0 and below 1", lambda value: 0 < value < 1) | NULL).absent_means(None))


@dataclass(frozen=True)
class Evaluation:
    every_steps: int | None = key((whole(1) | NULL).absent_means(None))


class Bound(NamedTuple):
    key: str
    score: str
    limit: float
    is_lower: bool


@dataclass(frozen=True)
class Require:
    min_val_accuracy: float | None = key(SHARE | NULL)
    max_val_loss: float | None = key(NOT_NEGATIVE | NULL)
    min: dict[str, float | None] | None = key(_BOUNDS)
    max: dict[str, float | None] | None = key(_BOUNDS)
    fits: bool = key(FLAG.absent_means(False))

    @property
    def bounds(self) -> list[Bound]:
        bounds = [
            ("min_val_accuracy", "val_accuracy", self.min_val_accuracy),
            ("max_val_loss", "val_loss", self.max_val_loss),
            *((f"min.{score}", score_name(score), limit) for score, limit in (self.min or {}).items()),
            *((f"max.{score}", score_name(score), limit) for score, limit in (self.max or {}).items()),
        ]
        return [Bound(f"require.{x}", score, limit, x[:3] == "min") for x, score, limit in bounds if limit is not None]


@dataclass(frozen=True)
class Sweep:
    jobs: int = key(whole(1).absent_means(1))
    skip_impossible: bool = key(FLAG.absent_means(False))
    stop_on_failure: bool = key(FLAG.absent_means(False))
    objective: str = key(TEXT.absent_means("val_loss"))


@dataclass(frozen=True)
class Config:
    model: Component = _component()
    data: Component = _component()
    task: Component = _component(absent_means=CLASSIFICATION)
    ipu: Ipu = _section(Ipu)
    precision: Precision = _section(Precision)
    trainer: Component = _component()
    optimizer: Component = _component()
    schedule: Schedule = _section(Schedule)
    logger: Logger = _section(Logger)
    checkpoint: Checkpointing = _section(Checkpointing)
    evaluation: Evaluation = _section(Evaluation)
    early_stopping: EarlyStopping = _section(EarlyStopping)
    ema: Ema = _section(Ema)
    callbacks: tuple[Component, ...] = _components()
    require: Require = _section(Require)
    sweep: Sweep = _section(Sweep)
    seed: int = key(whole(0, 2**32 - 1))
    epochs: int = key(whole(1))
    max_steps: int | None = key(whole(1) | NULL)
    monitor: str | None = key((TEXT | NULL).absent_means(None))
    monitor_mode: str | None = key((one_of("min", "max") | NULL).absent_means(None))
    mixup_alpha: float = key(NOT_NEGATIVE.absent_means(0.0))
    weights_from: str | None = key((TEXT | NULL).absent_means(None))
    device: str = key(one_of("auto", "ipu", "cuda", "cpu"))
    processes: int | None = key((whole(1, 1024) | NULL).absent_means(None))
    distributed: str = key(one_of("auto", "torch", "horovod").absent_means("auto"))

    @property
    def own_processes(self) -> int:
        """How many processes the run has, if no launcher has decided that."""
        return self.processes or self.ipu.stage_processes

    @property
    def components(self) -> list[Component]:
        """All that is built from a `_target_`."""
        return [*(getattr(self, group) for group in TARGETS), *self.metrics.values(), *self.callbacks]

    @property
    def metrics(self) -> dict[str, Component]:
        """Those of `task.metrics`. A user's task may mean something else by that key, and then there are none."""
        setting = self.task.arguments.get("metrics")
        return {
            name: Component(f"task.metrics.{name}", each["_target_"], {k: each[k] for k in each if k != "_target_"})
            for name, each in named_metrics(setting if METRICS.accepts(setting) else None).items()
        }

    def reopening(self, folder: Path | None) -> Config:
        """The same, with a model and data that may read what the run saved in its folder."""
        model, data = (dataclasses.replace(each, run_folder=folder) for each in (self.model, self.data))
        return dataclasses.replace(self, model=model, data=data)
