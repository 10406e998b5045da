"""What the two PyTorch trainers share, which is everything but the loop."""

from __future__ import annotations

import abc
import contextlib
from typing import TYPE_CHECKING, Any, Generator, Iterator, Mapping

import torch
from torch import Tensor

from ipu_core import backend, processes
from ipu_core.assembly import placement
from ipu_core.assembly.assemble import assemble, modes_note
from ipu_core.assembly.monitored import check_monitor
from ipu_core.assembly.stage_weights import build_own_share, share_out, take_first_weights
from ipu_core.assembly.survey import lay_out, rehearse_evaluation
from ipu_core.config import Config, InputError
from ipu_core.config.steps import Steps
from ipu_core.data.loader import batches_for
from ipu_core.data.order import evaluation_rows, rows_of_calls
from ipu_core.data.sharding import all_rows, merged_state, own_rows
from ipu_core.interfaces import CallResult, Data, FloatingPointTrap
from ipu_core.models.averaging import WeightAverage
from ipu_core.tasks.scores import Scorer

from .executor import Executor

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop

_EVALUATION = "evaluation/"
_FIRST_REPLICA = "replica0/"
_KEEPS_MODES = "keeps_modes"  # In the state of a run that leaves modules in evaluation mode.


class TorchTrainer(abc.ABC):
    """A `Trainer`. Given `weights`, the model starts from those, and not from its seed or `model.pretrained`."""

    resumes_at_evaluation = False
    once_reset_modes = True  # Whether an earlier release's trainer switched every module to training.

    def __init__(self, config: Config, data: Data, steps: Steps, weights: Mapping[str, Tensor] | None = None) -> None:
        ipu = config.ipu
        self.ipu, self.seed, self.data, self.steps = ipu, config.seed, data, steps
        self.model, pretrained = build_own_share(config, data, weights)
        self.task, self.optimizer = assemble(self.model, data, config)
        self.notes = {
            "Pretrained": "\n".join(pretrained),
            "Modes": modes_note(self.task),
            "Own steps" if self.task.needs_lightning else "Task": self.task.plan_note(),
        }
        self._group = processes.across_replicas()
        self.own_replicas = ipu.replicas // self._group.size

        self.layout = lay_out(self.task, self.optimizer, config, data)
        share_out(self.task, self.optimizer, self.layout)
        check_monitor(self.task, config, len(data.val) > 0)
        is_ours = config.model.is_ours and config.data.is_ours and config.task.is_ours
        if self.layout.estimate and not is_ours and not self.task.needs_lightning:
            rehearse_evaluation(self.task, data, ipu.micro_batch)
        if ipu.async_loading and not data.loading_ahead((config.seed, 0)):
            backend.check_pickles(data, config.data.target)
        placement.place(self.task, self.layout, ipu.recomputation)
        settings = (ipu, config.precision, config.seed, self.layout)
        self.training_options = placement.new_options(*settings, ipu.device_iterations, training=True)
        self.inference_options = placement.new_options(*settings, ipu.evaluation_iterations, training=False)

        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._average = WeightAverage(self.model)
        self._executor: Any = None
        self._restored: backend.DeviceState | None = None
        self._evaluation_state: dict[str, Tensor] = {}

    def fit(self, loop: Loop) -> None:
        with _raising_traps():
            self._fit(loop)

    def evaluate(self, split: str = "val") -> dict[str, Any]:
        with _raising_traps():
            return self._evaluate(split)

    def average_weights(self, decay: float) -> None:
        self._executor.copyWeightsToHost()
        self._average.update(decay)

    def take_weights(self, weights: Mapping[str, Tensor] | None) -> None:
        self._average.clear()
        take_first_weights(self.model, weights)
        self._evaluation_state = {}

    def timed_passes(self) -> list[Any]:
        return backend.timed_passes(self._executor)

    @abc.abstractmethod
    def _fit(self, loop: Loop) -> None:
        """As `fit`, with `for_training` and `for_scoring` around the executors."""

    @abc.abstractmethod
    def _evaluate(self, split: str) -> dict[str, Any]: ...

    def weights(self) -> Mapping[str, Tensor]:
        return self._average.weights()

    def state_dict(self) -> Mapping[str, Tensor]:
        restored = self._restored
        with self._average.holding(average=False):  # A stop may come during an evaluation.
            training = restored.tensors if restored else backend.device_state(self._executor, self.optimizer)
        modes = {_KEEPS_MODES: torch.tensor(True)} if self.task.kept_in_evaluation else {}
        return merged_state({**training, **self._evaluation_state, **modes, **self._average.state_dict()})

    def load_state_dict(self, state: dict[str, Tensor], runtime: Mapping[str, Any]) -> None:
        if self._group.size > 1 and any(key.endswith("generator") and f"{key}1" not in state for key in state):
            raise InputError(
                "This run was saved by an earlier ipu-core, whose replicas share one random generator, so it can go "
                "on only in one process. Resume it without the launcher."
            )
        if state.pop(_KEEPS_MODES, None) is None and self.once_reset_modes and self.task.kept_in_evaluation:
            self.task.kept_in_evaluation.clear()
            self.task.train()
            self.notes["Modes"] = "Modules built in evaluation mode go on in training mode, as they began this run"
        self._average.take_state(state)
        # With another number of processes, the saved count need not divide this process's micro batches.
        fused = runtime.get("fused_micro_batches") if processes.is_arranged_as(runtime) else None
        self._evaluation_state = {key: state.pop(key).clone() for key in list(state) if key.startswith(_EVALUATION)}
        self._restored = backend.DeviceState(state, fused)
        # The weights lack non-persistent buffers, and an evaluation may come before any training.
        buffers = dict(self.model.named_buffers())
        for key in (key for key in state if key.startswith(_FIRST_REPLICA)):
            names = [name for name in buffers if key.endswith((f".{name}", f"/{name}"))]
            if names:
                buffers[max(names, key=len)].copy_(state[key])

    def for_training(self, executor: Any, loop: Loop) -> Executor:
        @contextlib.contextmanager
        def compiling() -> Iterator[None]:
            with loop.compiling():
                yield
                self._restored = None  # The executor has it now.

        self._executor = Executor(executor, compiling, self._restored, self.optimizer)
        return self._executor

    def training_batches(self, epoch: int, first_call: int) -> Generator[Any, None, None]:
        """Each with what the task adds for its steps."""
        ipu, per_call = self.ipu, self.steps.per_call
        rows = rows_of_calls(self.data, self.seed, self.steps, epoch, first_call)
        rows, draw = own_rows(rows, ipu.micro_batch * self.own_replicas), (self.seed, epoch)
        batches = batches_for(self.training_options, ipu.micro_batch, self.data, "train", rows, draw, ipu.async_loading)
        with contextlib.closing(batches):
            for call, batch in enumerate(batches, epoch * self.steps.calls_per_epoch + first_call):
                steps = range(call * per_call + 1, (call + 1) * per_call + 1)
                yield self.task.training_batch(batch, steps, ipu.gradient_accumulation * self.own_replicas)

    def set_rate(self, steps_done: int) -> None:
        factor = self.steps.rate_factor(steps_done)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates):
            group["lr"] = peak * factor

    def call_result(self, outputs: Any) -> CallResult:
        metrics = {name: value.numpy() for name, value in self.task.training_metrics(outputs).items()}
        rate, executor = self.optimizer.param_groups[0]["lr"], self._executor
        return CallResult(rate, metrics, backend.numerics_stats(executor), backend.runtime_state(executor))

    def for_scoring(self, executor: Any, loop: Loop | None) -> Executor:
        state = {key[len(_EVALUATION) :]: value for key, value in self._evaluation_state.items()}
        compiling = loop.compiling if loop else contextlib.nullcontext
        return Executor(executor, compiling, backend.DeviceState(state) if state else None)

    def begin_scoring(self, split: str) -> Scorer:
        """The model holds any average until `end_scoring`, so the training executor must not attach in between."""
        self._group.broadcast_(self.task.buffers())  # Replica 0's are scored, saved, and sent back to all.
        if self._average:
            self._average.apply()
            self._group.broadcast_(self.model.buffers())
        run = self.ipu.micro_batch * self.own_replicas
        return Scorer(self.task, len(getattr(self.data, split)), lambda own: all_rows(own, run))

    def evaluation_batches(self, split: str) -> Generator[Any, None, None]:
        rows = evaluation_rows(len(getattr(self.data, split)), self.ipu.evaluation_batch)
        rows = own_rows(rows, self.ipu.micro_batch * self.own_replicas)
        batches = batches_for(self.inference_options, self.ipu.micro_batch, self.data, split, rows, None, ahead=False)
        with contextlib.closing(batches):
            for batch in batches:
                yield self.task.evaluation_batch(batch, self.ipu.micro_batch)

    def end_scoring(self, scorer: Scorer, split: str, inference: Any) -> dict[str, Any]:
        # A model may draw random numbers in evaluation too, from a stream that goes on from epoch to epoch.
        state = backend.device_state(inference) if inference.isCompiled() else {}
        if any(key.startswith("generator") for key in state):
            self._evaluation_state = {_EVALUATION + key: value for key, value in state.items()}
        self._average.restore()
        return scorer.scores(split)


@contextlib.contextmanager
def _raising_traps() -> Iterator[None]:
    try:
        yield
    except backend.poptorch().Error as error:
        if backend.is_floating_point_trap(error):
            raise FloatingPointTrap(str(error)) from error
        raise
