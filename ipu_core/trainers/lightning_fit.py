"""Lightning's training loop, reporting to the run's `Loop` as `Loop.run` would.

The run decides when to evaluate, to step a scheduler and to save, and may go on from the middle of an epoch. Lightning
has no hooks for that, short of unpickling a checkpoint, so a few methods of its loops are wrapped.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

import pytorch_lightning
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.processes.signals import signals
from ipu_core.tasks.lightning.host_state import HostState
from ipu_core.tasks.lightning.logged import publish
from ipu_core.tasks.lightning.playback import Training

from .lightning_scoring import Passes, Scoring

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop

    from .lightning import LightningTrainer

# Before 2.2, Lightning switches every module to training as it starts, and after each validation.
RESETS_MODES = pytorch_lightning.__version__.startswith(("2.0.", "2.1."))


class Fit:
    def __init__(self, parts: LightningTrainer, loop: Loop, scoring: Scoring) -> None:
        self._parts, self._loop, self._scoring, self._steps = parts, loop, scoring, parts.steps
        self._task: Any = parts.task
        self._logged: Any = self._task.logged if self._task.needs_lightning else None
        self._loader = Passes(
            lambda: parts.training_batches(loop.epoch, loop.calls_done_in_epoch),
            self._steps.calls_per_epoch,
            parts.data.train,
        )
        self._scores: dict[str, Any] | None = None  # Those of an epoch's end, until its hooks have run.
        self._before_evaluation: dict[str, Tensor] | None = None

    def hooks(self) -> dict[str, Callable[..., None]]:
        names = ("on_train_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_exception")
        return {name: getattr(self, f"_{name}") for name in names}

    def run(self, trainer: Any, module: Any) -> None:
        self._trainer, self._module, loop = trainer, module, self._loop
        self._state = HostState(trainer, module, self._logged, self._parts.has_own_rates)
        epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        _count(epochs.epoch_progress.current, (loop.step - loop.awaits_scores) // self._steps.per_epoch)
        self._count_steps()
        batches._should_check_val_fx = batches.update_lr_schedulers = lambda *args, **kwargs: False
        epochs.on_advance_start = functools.partial(self._begin_epoch, epochs.on_advance_start)
        batches.reset = _followed_by(batches.reset, self._find_place)
        batches.on_advance_end = _followed_by(batches.on_advance_end, self._end_call)
        epochs.on_advance_end = _followed_by(epochs.on_advance_end, self._end_epoch)
        trainer.fit(module, self._loader, self._scoring.loader if self._scoring.step else None)

    def host_state(self) -> dict[str, Tensor]:
        """An evaluation that is cut short is made again, so nothing that it has changed may be saved."""
        before = self._before_evaluation if self._loop.awaits_scores else None
        return self._parts.saved_on_host or before or self._state.tensors()

    def close(self) -> None:
        self._loader.close()

    def _on_train_start(self, trainer: Any, module: Any) -> None:
        signals.reclaim()  # Lightning would end the run on SIGTERM before we had saved it.
        executors, stage = trainer.strategy.poptorch_models, trainer.state.stage
        executor: Any = self._parts.for_training(executors[stage], self._loop)
        executors[stage] = self._training = Training(executor, self._parts, self._loop) if self._logged else executor
        if RESETS_MODES:
            self._task.train()

    def _begin_epoch(self, with_hooks: Callable[[], None]) -> None:
        # The hooks of a start run again on a resume, and often reset what the run had counted.
        saved = self._parts.saved_on_host
        if saved:
            self._state.load(saved)
        with_hooks()
        if saved and self._calls_done():
            self._state.load(saved)
        self._parts.saved_on_host = {}
        if self._logged:
            self._task.traced.check_same_are_trained()

    def _find_place(self) -> None:
        _count(self._trainer.fit_loop.epoch_loop.batch_progress.current, self._calls_done())
        self._loop.begin_epoch()
        if self._loop.awaits_scores:
            self._evaluate()

    def _on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._loop.data_arrived()
        self._parts.set_rate(self._loop.step)
        if self._loop.step:  # Not until now, since the last call's evaluation comes first.
            self._step_schedulers_of_call(self._loop.step, on_plateau=True)

    def _on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._result = self._parts.call_result(self._training.metrics if self._logged else outputs)
        if not self._logged:
            publish(trainer, {f"train_{name}": values.mean() for name, values in self._result.metrics.items()})
        step = self._loop.step + self._steps.per_call
        self._count_steps(step)
        self._step_schedulers_of_call(step, on_plateau=False)
        if step % self._steps.per_epoch == 0:
            self._step_schedulers("epoch", step // self._steps.per_epoch, on_plateau=False)

    def _end_call(self) -> None:
        loop = self._loop
        if self._trainer.should_stop and loop.step + self._steps.per_call < self._steps.total:
            loop.request_stop()
        if self._logged:
            self._training.send_changed_weights()
        self._before_evaluation = None
        values = {**self._sent_to_logger(), **(self._logged.take_step() if self._logged else {})}
        loop.end_call(self._result._replace(values=values))
        if loop.awaits_scores:
            self._evaluate()

    def _evaluate(self) -> None:
        trainer, loop = self._trainer, self._loop
        self._before_evaluation = self._state.tensors()
        loop.notify("on_evaluation_start")
        self._scores = {"val_samples": 0}
        if self._scoring.step:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            self._scores = self._scoring.finish()
            trainer.training = True
            if RESETS_MODES:
                self._task.train()
        if loop.calls_done_in_epoch:
            self._end_evaluation(self._logged.scores("train") if self._logged and loop.is_finished else {})

    def _on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._logged:
            self._logged.end("train")

    def _end_epoch(self) -> None:
        of_training = self._logged.scores("train") if self._logged else {}
        if self._logged:
            self._logged.reset("train")
        if self._scores is not None:
            self._step_schedulers("epoch", self._loop.epoch, on_plateau=True)
            self._end_evaluation(of_training)

    def _end_evaluation(self, of_training: dict[str, float]) -> None:
        scores = {**self._sent_to_logger(), **of_training, **(self._scores or {})}
        if self._trainer.should_stop:
            self._loop.request_stop()
        self._scores = None
        self._loop.end_evaluation(scores)
        self._trainer.should_stop = self._loop.is_finished

    def _on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._loop.save_despite(exception)  # Lightning is about to destroy the executors.

    def _calls_done(self) -> int:
        """In Lightning's epoch, which lasts until its evaluation is over."""
        return (self._loop.step - self._trainer.current_epoch * self._steps.per_epoch) // self._steps.per_call

    def _count_steps(self, steps: int | None = None) -> None:
        """Set `global_step`. Lightning would count calls."""
        progress = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = self._loop.step if steps is None else steps

    def _sent_to_logger(self) -> dict[str, float]:
        values, self._trainer.logger.values = self._trainer.logger.values, {}
        return values

    def _step_schedulers_of_call(self, last_step: int, on_plateau: bool) -> None:
        for step in range(last_step - self._steps.per_call, last_step) if self._trainer.lr_scheduler_configs else ():
            self._step_schedulers("step", step % self._steps.per_epoch + 1, on_plateau)

    def _step_schedulers(self, interval: str, count: int, on_plateau: bool) -> None:
        logged = self._trainer.callback_metrics
        for config in self._trainer.lr_scheduler_configs:
            if (config.interval, config.reduce_on_plateau) != (interval, on_plateau) or count % config.frequency:
                continue
            if not on_plateau or config.monitor in logged:
                self._module.lr_scheduler_step(config.scheduler, logged[config.monitor] if on_plateau else None)
            elif config.strict:
                raise InputError(f"The scheduler monitors {config.monitor!r}, but the module logged {list(logged)}.")


def _count(progress: Any, done: int) -> None:
    progress.ready = progress.started = progress.processed = progress.completed = done


def _followed_by(method: Callable[..., None], after: Callable[[], None]) -> Callable[..., None]:
    def both(*arguments: Any) -> None:
        method(*arguments)
        after()

    return both
