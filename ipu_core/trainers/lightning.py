"""`trainer=lightning`: the real `pl.Trainer`, with `IPUStrategy`."""

from __future__ import annotations

import contextlib
import logging
import warnings
from typing import Any, Iterator, Mapping

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor

from ipu_core import backend
from ipu_core.assembly.components import Data
from ipu_core.assembly.input_checks import as_input_errors
from ipu_core.config import Config
from ipu_core.config.steps import Steps
from ipu_core.processes.signals import signals
from ipu_core.tasks.lightning_module import OwnModule, metrics_in
from ipu_core.training.loop import Monitor

from .executor import Executor
from .torch_trainer import TorchTrainer

# Lightning's advice on workers and the like, which does not apply to our loaders.
_ADVICE = (
    r".*(does not have many workers|GPU available but not used|isinstance\(treespec, LeafSpec\)"
    r"|but have passed in a `LightningDataModule`).*"
)
# Before 2.2, Lightning switches every module to training as it starts.
_RESETS_MODES = pl.__version__.startswith(("2.0.", "2.1."))


class LightningTrainer(TorchTrainer):
    def __init__(self, config: Config, data: Data, steps: Steps, weights: Mapping[str, Tensor] | None = None) -> None:
        self._strategy_class = backend.ipu_strategy()
        super().__init__(config, data, steps, weights)

    def loop(self, monitor: Monitor) -> None:
        with self._lightning(_Training(self, monitor), monitor) as (trainer, module):
            _skip_to(trainer, monitor.epochs_left.start, monitor.step // self.steps.per_call)
            trainer.fit(module, datamodule=_Loaders(self, monitor))

    def evaluate(self) -> dict[str, Any]:
        scoring = _Scoring(self)
        with self.closing_loaders(), as_input_errors(), self._lightning(scoring, monitor=None) as (trainer, module):
            trainer.validate(module, datamodule=_Loaders(self), verbose=False)
        return scoring.scores()

    @contextlib.contextmanager
    def _lightning(
        self, callback: pl.Callback, monitor: Monitor | None
    ) -> Iterator[tuple[pl.Trainer, pl.LightningModule]]:
        # Its banner of devices would contradict our plan, which names the real one.
        for name in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ADVICE)
            trainer = pl.Trainer(
                accelerator="ipu",
                devices=self.own_replicas,
                strategy=self._strategy_class(
                    training_opts=self.training_options, inference_opts=self.inference_options
                ),
                plugins=[LightningEnvironment()],  # PopTorch joins any other processes, and Lightning must not.
                callbacks=[callback],
                max_epochs=self.steps.epochs,
                reload_dataloaders_every_n_epochs=1,
                num_sanity_val_steps=0,
                use_distributed_sampler=False,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
            if isinstance(self.objective, OwnModule):
                with self.objective.adapted(self.optimizer) as module:
                    yield trainer, module
            else:
                yield trainer, _Module(self, monitor)


def _skip_to(trainer: pl.Trainer, epoch: int, calls: int) -> None:
    """Set `current_epoch` and `global_step`. Lightning's own way to do that would unpickle a checkpoint."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.ready = epochs.started = epochs.processed = epochs.completed = epoch
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = calls


def _executors(trainer: pl.Trainer) -> dict[RunningStage, Any]:
    strategy: Any = trainer.strategy
    return strategy.poptorch_models


class _Module(pl.LightningModule):
    def __init__(self, parts: TorchTrainer, monitor: Monitor | None) -> None:
        super().__init__()
        self.objective = parts.objective
        self._parts = parts
        self._monitor = monitor

    def configure_optimizers(self) -> Any:
        return self._parts.optimizer

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._parts.with_mixup(batch, self._monitor.step) if self._monitor and self.trainer.training else batch

    def training_step(self, batch: Any, batch_idx: Tensor) -> dict[str, Tensor]:
        return self.objective(*self.objective.training_inputs(batch))

    def validation_step(self, batch: Any, batch_idx: Tensor) -> Any:
        return self.objective(*self.objective.evaluation_inputs(batch))


class _Loaders(pl.LightningDataModule):
    def __init__(self, parts: TorchTrainer, monitor: Monitor | None = None) -> None:
        super().__init__()
        self._parts = parts
        self._monitor: Any = monitor

    def train_dataloader(self) -> Any:
        trainer: Any = self.trainer
        return self._parts.training_loader(trainer.current_epoch, self._monitor.calls_done_in_epoch)

    def val_dataloader(self) -> Any:
        return self._parts.evaluation_loader()


class _Scoring(pl.Callback):
    def __init__(self, parts: TorchTrainer, monitor: Any = None) -> None:
        self._parts = parts
        self._monitor = monitor
        self._batches: list[dict[str, np.ndarray]] = []

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._batches = []
        executors, stage = _executors(trainer), RunningStage.VALIDATING
        if not isinstance(executors[stage], Executor):
            executors[stage] = self._parts.for_scoring(executors[stage], self._monitor)
        self._parts.before_scoring()

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._parts.after_scoring(_executors(trainer)[RunningStage.VALIDATING])

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._batches.append(self._parts.objective.sample_scores(outputs, batch))

    def scores(self) -> dict[str, Any]:
        return self._parts.scores_from(self._batches)


class _Training(_Scoring):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        signals.reclaim()  # Lightning would end the run on SIGTERM before we had saved it.
        executors, stage = _executors(trainer), RunningStage.TRAINING
        executors[stage] = self._parts.for_training(executors[stage], self._monitor)
        if _RESETS_MODES:
            self._parts.objective.train()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._monitor.begin_epoch()

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int) -> None:
        self._monitor.data_arrived()
        self._parts.set_rate(self._monitor.step)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        metrics = outputs if isinstance(module, _Module) else metrics_in(outputs)
        self._parts.record_call(self._monitor, metrics)

    def on_validation_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *batch: Any) -> None:
        self._monitor.stop_if_signalled()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self._monitor.save_despite(exception)  # Lightning is about to destroy the executors.

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        super().on_validation_end(trainer, module)
        self._monitor.record_scores(self.scores())
