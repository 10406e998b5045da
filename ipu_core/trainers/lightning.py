"""`trainer=lightning`: the real `pl.Trainer`, with `IPUStrategy`."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator, Mapping

import pytorch_lightning
from torch import Tensor

from ipu_core import backend, processes
from ipu_core.assembly.components import build
from ipu_core.assembly.lightning_module import callback_classes, callback_problems, own_callbacks, step_problems
from ipu_core.assembly.stage_weights import check_savers
from ipu_core.config import Config, InputError
from ipu_core.config.steps import Steps
from ipu_core.data.sharding import merged_state
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import new_trainer, package_of, replacing
from ipu_core.tasks.base import Task
from ipu_core.tasks.lightning.host_state import PREFIX

from .executor import Executor
from .lightning_fit import RESETS_MODES, Fit
from .lightning_scoring import Scoring, StepScoring, TaskScoring
from .torch_trainer import TorchTrainer

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop

# Advice on workers and the like, which does not apply to our loaders, or to an optimiser that steps on the device.
_ADVICE = (
    r".*(does not have many workers|isinstance\(treespec, LeafSpec\)|but have no `val_dataloader`"
    r"|`optimizer.step\(\)`).*"
)
_SHORT_BATCH = "short_batch/"


class LightningTrainer(TorchTrainer):
    once_reset_modes = RESETS_MODES
    resumes_at_evaluation = True

    def __init__(self, config: Config, data: Data, steps: Steps, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(config, data, steps, weights)
        self.has_own_rates, self._epochs = config.schedule.decay == "own", config.epochs
        kinds, is_own = callback_classes(config), self.task.needs_lightning
        self._package = package_of(type(self.model)) if is_own else pytorch_lightning
        if kinds and not is_own:
            self._package = package_of(next(iter(kinds.values())), "Callback")
        problems = list(callback_problems(kinds.values(), self._package))
        if problems := problems + (step_problems(self.task, data, self.ipu.micro_batch) if is_own else []):
            raise InputError(*problems)
        self._strategy_class = backend.ipu_strategy(self._package)
        callbacks = [build(each) for each in config.callbacks if each.group in kinds]
        own = own_callbacks(self.model) if is_own else []
        # As in Lightning, the module's own replace those of the same class.
        callbacks = [each for each in callbacks if not any(isinstance(x, type(each)) for x in own)] + own
        check_savers(each for each in callbacks if isinstance(each, self._package.callbacks.Checkpoint))
        writers = (self._package.callbacks.Checkpoint, self._package.callbacks.ProgressBar)
        self._callbacks = [each for each in callbacks if processes.is_first() or not isinstance(each, writers)]
        self.saved_on_host: dict[str, Tensor] = {}  # From the checkpoint that the run goes on from.
        self._short_batch_state: dict[str, Tensor] = {}
        self._running: Fit | None = None

    def _fit(self, loop: Loop) -> None:
        with self._scoring(loop, "val") as scoring:
            fit = self._running = Fit(self, loop, scoring)
            with contextlib.closing(fit), self._lightning({**scoring.hooks(), **fit.hooks()}, loop) as (
                trainer,
                module,
            ):
                fit.run(trainer, module)

    def _evaluate(self, split: str) -> dict[str, Any]:
        with self._scoring(None, split) as scoring:
            if not scoring.step and split == "val":
                raise InputError(f"Nothing can be scored: {self.task.plan_note()}.")
            if not scoring.step:
                return {}
            with self._lightning(scoring.hooks(), None) as (trainer, module):
                run = trainer.test if scoring.step == "test_step" else trainer.validate
                run(module, dataloaders=scoring.loader, verbose=False)
                return scoring.finish()

    def set_rate(self, steps_done: int) -> None:
        if not self.has_own_rates:
            super().set_rate(steps_done)

    def take_weights(self, weights: Mapping[str, Tensor] | None) -> None:
        super().take_weights(weights)
        self._short_batch_state = {}

    def state_dict(self) -> Mapping[str, Tensor]:
        on_host = self._running.host_state() if self._running else self.saved_on_host
        return {**super().state_dict(), **merged_state(self._short_batch_state), **on_host}

    def load_state_dict(self, state: dict[str, Tensor], runtime: Mapping[str, Any]) -> None:
        self.saved_on_host, self._short_batch_state = (
            {key: state.pop(key).clone() for key in list(state) if key.startswith(prefix)}
            for prefix in (PREFIX, _SHORT_BATCH)
        )
        super().load_state_dict(state, runtime)

    def for_short_batch(self, executor: Any, loop: Loop | None) -> Executor:
        """As `for_scoring`. This program has a random stream of its own."""
        state = {key[len(_SHORT_BATCH) :]: value for key, value in self._short_batch_state.items()}
        compiling = loop.compiling if loop else contextlib.nullcontext
        return Executor(executor, compiling, backend.DeviceState(state) if state else None)

    def keep_short_batch_state(self, executor: Any) -> None:
        state = backend.device_state(executor) if executor.isCompiled() else {}
        if any(key.startswith("generator") for key in state):
            self._short_batch_state = {_SHORT_BATCH + key: value for key, value in state.items()}

    def _scoring(self, loop: Loop | None, split: str) -> contextlib.closing[Scoring]:
        return contextlib.closing((StepScoring if self.task.needs_lightning else TaskScoring)(self, loop, split))

    @contextlib.contextmanager
    def _lightning(self, hooks: Mapping[str, Callable[..., None]], loop: Loop | None) -> Iterator[tuple[Any, Any]]:
        """`hooks` make a callback that comes before the user's."""
        package = self._package
        with warnings.catch_warnings(), self._module() as module, replacing(module, configure_callbacks=list):
            warnings.filterwarnings("ignore", _ADVICE)
            trainer = new_trainer(
                package,
                self.data.datamodule if self.task.needs_lightning else None,
                loop.folder if loop else None,
                accelerator="ipu",
                devices=self.own_replicas,
                strategy=self._strategy_class(
                    training_opts=self.training_options, inference_opts=self.inference_options
                ),
                callbacks=[package.callbacks.LambdaCallback(**hooks), *self._callbacks],
                max_epochs=self._epochs,
            )
            yield trainer, module

    @contextlib.contextmanager
    def _module(self) -> Generator[Any, None, None]:
        if self.task.needs_lightning:
            with self.task.lightning_module(self.optimizer) as module:
                yield module
        else:
            yield type("TaskModule", (_TaskSteps, self._package.LightningModule), {})(self.task, self.optimizer)


class _TaskSteps:
    """The LightningModule around a plain model and its task."""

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
