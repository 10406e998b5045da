"""Our training step and its peers. Each trains the same weights on the same batches, for ever.

A contender calls `stepped(loss)` after each update. It imports only what it needs, so that its memory is its own.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import tempfile
import warnings
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import texts
from .stock_vit import stock_vit
from .workloads import BATCHES, DECAY, MEAN, RATE, STD, AnyWorkload, TextWorkload, Workload

Stepped = Callable[[float], None]
_LOSS_SCALE = 256


def new_model(workload: Workload) -> nn.Module:
    from ipu_core import models

    torch.manual_seed(0)
    return getattr(models, workload.model)(**workload.model_arguments)


def pixel_batches(workload: Workload) -> list[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    shape = (BATCHES, workload.batch, workload.channels, workload.image_size, workload.image_size)
    pixels = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return list(zip(pixels, torch.randint(10, shape[:2], generator=generator)))


def float_batches(workload: Workload) -> list[tuple[Tensor, Tensor]]:
    return [((pixels / 255 - MEAN) / STD, labels) for pixels, labels in pixel_batches(workload)]


def our_batches(workload: AnyWorkload) -> list[tuple[Any, Tensor]]:
    """The arguments of `our_step`'s step."""
    return texts.our_batches(workload) if isinstance(workload, TextWorkload) else pixel_batches(workload)


def peer_batches(workload: AnyWorkload) -> list[tuple[Tensor, Tensor]]:
    return texts.stock_batches(workload) if isinstance(workload, TextWorkload) else float_batches(workload)


def peer_model(workload: AnyWorkload, attention: str | None = None) -> nn.Module:
    if isinstance(workload, TextWorkload):
        return texts.stock_model(workload, attention)
    return stock_vit(workload, new_model(workload), attention) if workload.has_stock_model else new_model(workload)


def peer_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    if hasattr(model, "main_input_name"):  # One of `transformers`, which has its own loss.
        return model(inputs, labels=labels).loss
    return F.cross_entropy(model(inputs), labels)


def step_flops(workload: AnyWorkload) -> int:
    """Those of the matmuls and convolutions, forward and backward. Causal attention is counted in full."""
    from torch.utils.flop_counter import FlopCounterMode

    # The counter does not see inside the CPU's fused attention.
    model, (inputs, labels) = peer_model(workload, attention="eager"), peer_batches(workload)[0]
    with FlopCounterMode(display=False) as counter:
        peer_loss(model, inputs[:1], labels[:1]).backward()
    return counter.get_total_flops() * workload.batch


def eager(
    workload: AnyWorkload,
    stepped: Stepped,
    compiled: bool = False,
    autocast: torch.dtype | None = None,
    tuned: bool = False,
) -> None:
    model, count, batches = peer_model(workload), workload.accumulation, peer_batches(workload)
    if tuned and isinstance(workload, Workload):
        model = model.to(memory_format=torch.channels_last)
        batches = [(images.to(memory_format=torch.channels_last), labels) for images, labels in batches]
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=DECAY, fused=tuned or None)
    loss_of = torch.compile(peer_loss, dynamic=False) if compiled else peer_loss
    precision = partial(torch.autocast, "cpu", autocast) if autocast else contextlib.nullcontext
    scaler = torch.amp.GradScaler("cpu", _LOSS_SCALE, enabled=autocast == torch.float16)
    for inputs, labels in itertools.cycle(batches):
        optimizer.zero_grad()
        total = 0.0
        for x, y in zip(inputs.chunk(count), labels.chunk(count)):
            with precision():
                loss = loss_of(model, x, y) / count
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.step(optimizer)
        scaler.update()
        stepped(total)


def tuned_eager(workload: AnyWorkload, stepped: Stepped, **options: Any) -> None:
    """With those of our gains that anyone could copy: channels-last, a fused AdamW and the allocator's settings."""
    from ipu_core.portable.allocator import keep_freed_memory

    keep_freed_memory()
    eager(workload, stepped, tuned=True, **options)


def lightning(workload: Workload, stepped: Stepped) -> None:
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = new_model(workload)
            self.losses: list[float] = []

        def training_step(self, batch: Any) -> Tensor:
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def on_train_batch_end(self, *batch: Any) -> None:
            if len(self.losses) == workload.accumulation:
                stepped(sum(self.losses) / len(self.losses))
                self.losses.clear()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=RATE, weight_decay=DECAY)

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    samples = torch.utils.data.TensorDataset(*map(torch.cat, zip(*float_batches(workload))))
    order = list(range(len(samples))) * 1000  # Long epochs, whose ends cost nothing.
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=-1, accumulate_grad_batches=workload.accumulation, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(samples, workload.micro_batch, sampler=order))


def hf_trainer(workload: AnyWorkload, stepped: Stepped) -> None:
    """As it comes, which is with a fused AdamW, but without its clipping."""
    import transformers

    model, losses = peer_model(workload), []

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments: Any, **options: Any) -> Tensor:
            loss = super().training_step(*arguments, **options)
            losses.append(loss.item())
            return loss

    class Report(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            stepped(sum(losses))
            losses.clear()

    inputs, labels = map(torch.cat, zip(*peer_batches(workload)))
    samples = [{model.main_input_name: x, "labels": y} for x, y in zip(inputs, labels)] * 1000  # Long epochs.
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=1 << 30,
            per_device_train_batch_size=workload.micro_batch,
            gradient_accumulation_steps=workload.accumulation,
            train_sampling_strategy="sequential",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            weight_decay=DECAY,
            max_grad_norm=0,
            use_cpu=True,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Report()])
        trainer.model_accepts_loss_kwargs = False  # Or it would sum a classifier's micro batches, not average them.
        trainer.train()


def keras_fit(workload: Workload, stepped: Stepped) -> None:
    import tensorflow as tf

    from ipu_core.models import keras as twins

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
    tf.config.threading.set_inter_op_parallelism_threads(1)
    count, losses = workload.accumulation, [0.0]

    def on_batch_end(batch: int, logs: dict[str, float]) -> None:
        if (batch + 1) % count == 0:
            losses.append(logs["loss"] * (batch + 1) / count)  # Keras gives the epoch's mean so far.
            stepped(losses[-1] - losses[-2])

    model = getattr(twins, workload.model)(**workload.model_arguments)
    model.set_torch_weights({name: value.numpy() for name, value in new_model(workload).state_dict().items()})
    optimizer = tf.keras.optimizers.AdamW(
        RATE, DECAY, epsilon=1e-8, gradient_accumulation_steps=count if count > 1 else None
    )
    model.compile(optimizer, tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    images, labels = map(torch.cat, zip(*float_batches(workload)))
    samples = tf.data.Dataset.from_tensor_slices((images.permute(0, 2, 3, 1).numpy(), labels.numpy()))
    batches = samples.batch(workload.micro_batch, drop_remainder=True).cache().repeat()
    callback = tf.keras.callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
    model.fit(batches, steps_per_epoch=1 << 30, shuffle=False, verbose=0, callbacks=[callback])


def ours(workload: AnyWorkload, stepped: Stepped, precision: tuple[str, ...] = ()) -> None:
    step = our_step(workload, precision)
    for batch in itertools.cycle(our_batches(workload)):
        stepped(step(*batch))


def our_step(workload: AnyWorkload, overrides: tuple[str, ...]) -> Callable[[Any, Tensor], float]:
    """The step takes one of `our_batches`, and gives its loss."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    from ipu_core import backend
    from ipu_core.assembly.components import build_data
    from ipu_core.config import groups, load_config
    from ipu_core.config.steps import Steps
    from ipu_core.trainers import PopTorchTrainer

    with initialize_config_dir(str(groups.CONF), version_base="1.3"):
        composed = compose("config", [*workload.overrides(workload.batch), *overrides])
    config = load_config(OmegaConf.to_container(composed))
    backend.select("cpu")
    data = build_data(config)
    trainer = PopTorchTrainer(config, data, Steps(config, len(data.train)))
    executor = backend.poptorch().trainingModel(trainer.task, trainer.training_options, trainer.optimizer)
    task, numbers = trainer.task, itertools.count(1)

    def step(inputs: Any, targets: Tensor) -> float:
        number = next(numbers)
        batch = task.training_batch((inputs, targets), range(number, number + 1), workload.accumulation)
        return executor(*task.training_inputs(batch))["loss"].mean().item()

    return step


NARROW = ("bf16", "fp8", "mxfp8")
CONTENDERS: dict[str, Callable[[Any, Stepped], None]] = {
    "eager": eager,
    "fp32": ours,
    "fp16_sr": partial(ours, precision=("precision=fp16_sr",)),
    "half-partials": partial(ours, precision=("precision=fp16_sr", "precision.partials=half")),
    **{name: partial(ours, precision=(f"precision={name}",)) for name in NARROW},
    "tuned-eager": tuned_eager,
    "lightning": lightning,
    "hf-trainer": hf_trainer,
    "torch.compile": partial(tuned_eager, compiled=True),
    "stock-float16": partial(eager, autocast=torch.float16),
    "stock-bfloat16": partial(tuned_eager, autocast=torch.bfloat16),
    "keras": keras_fit,
}
OURS = ("fp32", "fp16_sr", "half-partials", *NARROW)
FLOAT32_PEERS = ("eager", "tuned-eager", "lightning", "hf-trainer", "torch.compile", "keras")
IN_16_BITS = ("fp16_sr", "half-partials", "bf16", "stock-float16", "stock-bfloat16")
IN_8_BITS = ("fp8", "mxfp8")
