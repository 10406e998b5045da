"""`trainer=lightning`: the real `pl.Trainer`, with `IPUStrategy`."""

from __future__ import annotations

import contextlib
import logging
import warnings
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator, Mapping

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor

from ipu_core import backend
from ipu_core.config import Config
from ipu_core.config.steps import Steps
from ipu_core.interfaces import Data
from ipu_core.processes.signals import signals
from ipu_core.tasks.base import Task

from .executor import Executor
from .torch_trainer import TorchTrainer

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop

# Lightning's advice on workers and the like, which does not apply to our loaders.
_ADVICE = (
    r".*(does not have many workers|GPU available but not used|isinstance\(treespec, LeafSpec\)"
    r"|but have passed in a `LightningDataModule`).*"
)
# Before 2.2, Lightning switches every module to training as it starts.
_RESETS_MODES = pl.__version__.startswith(("2.0.", "2.1."))


class LightningTrainer(TorchTrainer):
    once_reset_modes = _RESETS_MODES

    def __init__(self, config: Config, data: Data, steps: Steps, weights: Mapping[str, Tensor] | None = None) -> None:
        self._strategy_class = backend.ipu_strategy()
        super().__init__(config, data, steps, weights)

    def _fit(self, loop: Loop) -> None:
        with self._lightning(_Training(self, loop, "val")) as (trainer, module), _Loaders(self, loop, "val") as loaders:
            _skip_to(trainer, loop.epoch, loop.step // self.steps.per_call)
            trainer.fit(module, datamodule=loaders)

    def _evaluate(self, split: str) -> dict[str, Any]:
        scoring = _Scoring(self, None, split)
        with self._lightning(scoring) as (trainer, module), _Loaders(self, None, split) as loaders:
            trainer.validate(module, datamodule=loaders, verbose=False)
        return scoring.scores

    @contextlib.contextmanager
    def _lightning(self, callback: pl.Callback) -> Iterator[tuple[pl.Trainer, pl.LightningModule]]:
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
            if self.task.needs_lightning:
                with self.task.lightning_module(self.optimizer) as module:
                    yield trainer, module
            else:
                yield trainer, _Module(self.task, self.optimizer)


def _skip_to(trainer: pl.Trainer, epoch: int, calls: int) -> None:
    """Set `current_epoch` and `global_step`. Lightning's own way to do that would unpickle a checkpoint."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.ready = epochs.started = epochs.processed = epochs.completed = epoch
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = calls


def _executors(trainer: pl.Trainer) -> dict[RunningStage, Any]:
    strategy: Any = trainer.strategy
    return strategy.poptorch_models


class _Module(pl.LightningModule):
    def __init__(self, task: Task, optimizer: Any) -> None:
        super().__init__()
        self.objective = task  # Checkpoints hold this name.
        self._optimizer = optimizer

    def configure_optimizers(self) -> Any:
        return self._optimizer

    def training_step(self, batch: Any, batch_idx: Tensor) -> dict[str, Tensor]:
        return self.objective(*self.objective.training_inputs(batch))

    def validation_step(self, batch: Any, batch_idx: Tensor) -> Any:
        return self.objective(*self.objective.evaluation_inputs(batch))


class _Pass:
    """One pass over a split. Lightning needs its length, and would rebuild a `DataLoader`."""

    def __init__(self, batches: Callable[[], Generator[Any, None, None]], length: int) -> None:
        self._batches, self._length = batches, length
        self._running: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self._running = self._batches()
        return self._running

    def close(self) -> None:
        if self._running:
            self._running.close()


class _Loaders(pl.LightningDataModule, contextlib.AbstractContextManager):
    """Lightning leaves a pass unfinished, so each is closed here, with any processes that it has."""

    def __init__(self, parts: TorchTrainer, loop: Any, split: str) -> None:
        super().__init__()
        self._parts, self._loop, self._split = parts, loop, split
        self._passes: dict[str, _Pass] = {}

    def train_dataloader(self) -> Any:
        parts, epoch, done = self._parts, self._loop.epoch, self._loop.calls_done_in_epoch
        return self._open(
            "train", _Pass(lambda: parts.training_batches(epoch, done), parts.steps.calls_in(epoch) - done)
        )

    def val_dataloader(self) -> Any:
        parts, split = self._parts, self._split
        calls = -(-len(getattr(parts.data, split)) // parts.ipu.evaluation_batch)
        return self._open(split, _Pass(lambda: parts.evaluation_batches(split), calls))

    def __exit__(self, *error: object) -> None:
        for each in self._passes.values():
            each.close()

    def _open(self, split: str, new: _Pass) -> _Pass:
        if split in self._passes:
            self._passes[split].close()
        self._passes[split] = new
        return new


class _Scoring(pl.Callback):
    def __init__(self, parts: TorchTrainer, loop: Any, split: str) -> None:
        self._parts, self._loop, self._split = parts, loop, split
        self.scores: dict[str, Any] = {}

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._scorer = self._parts.begin_scoring(self._split)
        executors, stage = _executors(trainer), RunningStage.VALIDATING
        if not isinstance(executors[stage], Executor):
            executors[stage] = self._parts.for_scoring(executors[stage], self._loop)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._scorer.add(self._parts.task.sample_scores(outputs, batch))

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.scores = self._parts.end_scoring(self._scorer, self._split, _executors(trainer)[RunningStage.VALIDATING])


class _Training(_Scoring):
    """Passes Lightning's events on to the run's `Loop`, as `Loop.run` would."""

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        signals.reclaim()  # Lightning would end the run on SIGTERM before we had saved it.
        executors, stage = _executors(trainer), RunningStage.TRAINING
        executors[stage] = self._parts.for_training(executors[stage], self._loop)
        if _RESETS_MODES:
            self._parts.task.train()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._loop.begin_epoch()

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int) -> None:
        self._loop.data_arrived()
        self._parts.set_rate(self._loop.step)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loop.end_call(self._parts.call_result(outputs))
        trainer.should_stop |= self._loop.stops_early

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        super().on_validation_start(trainer, module)
        self._loop.notify("on_evaluation_start")

    def on_validation_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *batch: Any) -> None:
        self._loop.notify("on_evaluation_batch")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        super().on_validation_end(trainer, module)
        self._loop.end_evaluation(self.scores)
        trainer.should_stop |= self._loop.stops_early

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self._loop.save_despite(exception)  # Lightning is about to destroy the executors.
