"""`trainer=lightning`: the real `pl.Trainer`, with `IPUStrategy`."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor

from ipu_core import backend
from ipu_core.config import Config
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData

from .monitor import Monitor
from .torch_trainer import TorchTrainer

# Lightning's advice on workers and the like, which does not apply to batches gathered from memory.
_ADVICE = r".*(does not have many workers|GPU available but not used|isinstance\(treespec, LeafSpec\)).*"


class LightningTrainer(TorchTrainer):
    def __init__(self, config: Config, data: ImageData, steps: Steps) -> None:
        self._strategy_class = backend.ipu_strategy()
        super().__init__(config, data, steps)

    def loop(self, monitor: Monitor) -> None:
        # Its banner of devices would contradict our plan, which names the real one.
        for name in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ADVICE)
            trainer = pl.Trainer(
                accelerator="ipu",
                devices=self.config.ipu.replicas,
                strategy=self._strategy_class(
                    training_opts=self.training_options, inference_opts=self.inference_options
                ),
                plugins=[LightningEnvironment()],  # One process, even inside a cluster's job.
                max_epochs=self.steps.epochs,
                reload_dataloaders_every_n_epochs=1,
                num_sanity_val_steps=0,
                use_distributed_sampler=False,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
            trainer.fit(_Module(self, monitor))


class _Module(pl.LightningModule):
    def __init__(self, parts: TorchTrainer, monitor: Monitor) -> None:
        super().__init__()
        self.classifier = parts.classifier
        self._parts = parts
        self._monitor = monitor
        self._logits: list[np.ndarray] = []

    def configure_optimizers(self) -> Any:
        return self._parts.optimizer

    def train_dataloader(self) -> Any:
        return self._parts.training_loader(self.current_epoch)

    def val_dataloader(self) -> Any:
        return self._parts.evaluation_loader()

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: Tensor) -> dict[str, Tensor]:
        loss, accuracy = self.classifier(*batch)
        return {"loss": loss, "accuracy": accuracy}

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: Tensor) -> Tensor:
        return self.classifier(batch[0])

    def on_train_epoch_start(self) -> None:
        self._monitor.begin_epoch(self.current_epoch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._parts.set_rate(self._monitor.step)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        strategy: Any = self.trainer.strategy
        executor = strategy.poptorch_models[RunningStage.TRAINING]
        self._parts.record_call(self._monitor, executor, outputs["loss"], outputs["accuracy"])

    def on_validation_start(self) -> None:
        self._logits = []

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._logits.append(outputs.numpy())

    def on_validation_end(self) -> None:
        self._monitor.end_epoch(self._logits)
