"""All that the two PyTorch trainers share, which is everything but the loop."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_core import backend, processes
from ipu_core.assembly import placement
from ipu_core.assembly.assemble import assemble
from ipu_core.assembly.components import Data
from ipu_core.assembly.input_checks import as_input_errors
from ipu_core.assembly.network import build_network
from ipu_core.assembly.survey import lay_out, rehearse_evaluation
from ipu_core.config import Config, InputError
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData
from ipu_core.data.images.loading import loader
from ipu_core.data.order import evaluation_rows, training_rows
from ipu_core.data.user_dataset import own_loader
from ipu_core.runs.storage import Content
from ipu_core.runs.tensor_files import in_pieces
from ipu_core.tasks.lightning_module import OwnModule
from ipu_core.tasks.mixup import mixup_coefficient
from ipu_core.tasks.scores import mean_scores
from ipu_core.training.distributed import all_rows, merged_state, own_rows
from ipu_core.training.loop import Diverged, Monitor

from .executor import Executor

_EVALUATION = "evaluation/"
_FIRST_REPLICA = "replica0/"


class TorchTrainer(abc.ABC):
    """Given `weights`, the model starts from those, and not from its seed or `model.pretrained`."""

    def __init__(self, config: Config, data: Data, steps: Steps, weights: Mapping[str, Tensor] | None = None) -> None:
        self.config = config
        self.data = data
        self.steps = steps
        ipu = config.ipu
        self.model, self.pretrained_notes = build_network(config, data, weights)
        self.objective, self.optimizer = assemble(self.model, data, config)
        self.modes_note = self.objective.modes_note()
        self._group = processes.current()
        self._group.broadcast_([*self.objective.parameters(), *self.objective.buffers()])
        self.own_replicas = ipu.replicas // self._group.size
        self.layout = lay_out(self.objective, self.optimizer, config, data)
        self.layers_per_ipu = self.layout.layers_per_ipu
        self._evaluation_micro_batch = 1 if isinstance(self.objective, OwnModule) else ipu.micro_batch
        if self.layout.estimate:
            rehearse_evaluation(self.objective, config, data, self._evaluation_micro_batch)
        if ipu.async_loading and not isinstance(data, ImageData):
            backend.check_pickles(data.train.dataset, config.data.target)
        placement.place(self.objective, self.layout)
        placement.mark_recomputation(self.model, ipu.recomputation, self.layers_per_ipu)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]

        iterations = ipu.evaluation_iterations * ipu.micro_batch // self._evaluation_micro_batch
        self.training_options = placement.new_options(config, self.layout, ipu.device_iterations, training=True)
        self.inference_options = placement.new_options(config, self.layout, iterations, training=False)
        self._open_loaders: dict[str, Any] = {}
        self._executor: Any = None
        self._restored: backend.DeviceState | None = None
        self._evaluation_state: dict[str, Tensor] = {}

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def trained_parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def fit(self, monitor: Monitor) -> None:
        try:
            with self.closing_loaders(), as_input_errors():
                self.loop(monitor)
        except backend.poptorch().Error as error:
            if self.config.precision.exceptions and "floating-point exception" in str(error).lower():
                raise Diverged(f"{error} It came in the call after step {monitor.step}.") from error
            raise

    @abc.abstractmethod
    def loop(self, monitor: Monitor) -> None:
        """Train and evaluate for the monitor's epochs, with `for_training` and `for_scoring` around the executors."""

    @abc.abstractmethod
    def evaluate(self) -> dict[str, Any]:
        """The validation scores of the model as it is, without any training."""

    def serialized_weights(self) -> Content:
        """As with the state, these are views, which must be written before training goes on."""
        return in_pieces(self.model.state_dict())

    def serialized_state(self) -> Content:
        """All that a resume needs beside the weights. Every process must ask for it."""
        training = self._restored.tensors if self._restored else backend.device_state(self._executor, self.optimizer)
        return in_pieces(merged_state({**training, **self._evaluation_state}))

    def restore(self, state: dict[str, Tensor], runtime: Mapping[str, Any]) -> None:
        if self._group.size > 1 and any(key.endswith("generator") and f"{key}1" not in state for key in state):
            raise InputError("This run's replicas share one random stream, so it can go on only in one process.")
        # With another number of processes, the saved count need not divide this process's micro batches.
        fused = runtime.get("fused_micro_batches") if runtime.get("processes", 1) == self._group.size else None
        self._evaluation_state = {key: state.pop(key).clone() for key in list(state) if key.startswith(_EVALUATION)}
        self._restored = backend.DeviceState(state, fused)
        # The weights lack non-persistent buffers, and an evaluation may come before any training.
        buffers = dict(self.model.named_buffers())
        for key in (key for key in state if key.startswith(_FIRST_REPLICA)):
            names = [name for name in buffers if key.endswith((f".{name}", f"/{name}"))]
            if names:
                buffers[max(names, key=len)].copy_(state[key])

    def for_training(self, executor: Any, monitor: Monitor) -> Executor:
        @contextlib.contextmanager
        def compiling() -> Iterator[None]:
            with monitor.compiling():
                yield
                self._restored = None  # The executor has it now.

        self._executor = Executor(executor, compiling, self._restored, self.optimizer)
        return self._executor

    def for_scoring(self, executor: Any, monitor: Monitor | None) -> Executor:
        state = {key[len(_EVALUATION) :]: value for key, value in self._evaluation_state.items()}
        compiling = monitor.compiling if monitor else contextlib.nullcontext
        return Executor(executor, compiling, backend.DeviceState(state) if state else None)

    def before_scoring(self) -> None:
        self._group.broadcast_(self.objective.buffers())  # Replica 0's are scored, saved, and sent back to all.

    def after_scoring(self, inference: Any) -> None:
        """A model may draw random numbers in evaluation too, from a stream that goes on from epoch to epoch."""
        state = backend.device_state(inference)
        if any(key.startswith("generator") for key in state):
            self._evaluation_state = {_EVALUATION + key: value for key, value in state.items()}

    def scores_from(self, batches: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Any]:
        """From each sample's scores in this process's evaluation batches."""
        run = self._evaluation_micro_batch * self.own_replicas
        columns = {name: all_rows(np.concatenate([each[name] for each in batches]), run) for name in batches[0]}
        return mean_scores([columns], len(self.data.val))

    def set_rate(self, steps_done: int) -> None:
        factor = self.steps.rate_factor(steps_done)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates):
            group["lr"] = peak * factor

    def with_mixup(self, batch: Any, steps_done: int) -> Any:
        """Add each step's coefficient to a training batch, once for each of its micro batches."""
        config, ipu = self.config, self.config.ipu
        if not config.mixup_alpha:
            return batch
        steps = range(steps_done + 1, steps_done + 1 + ipu.device_iterations)
        shares = torch.tensor([mixup_coefficient(config.mixup_alpha, config.seed, step) for step in steps])
        return (*batch, shares.repeat_interleave(ipu.gradient_accumulation * self.own_replicas))

    def record_call(self, monitor: Monitor, metrics: Mapping[str, Tensor]) -> None:
        values = {name: value.numpy() for name, value in metrics.items()}
        monitor.record_runtime(backend.runtime_state(self._executor))
        monitor.record_metrics(self.optimizer.param_groups[0]["lr"], values, backend.numerics_stats(self._executor))

    def training_loader(self, epoch: int, first_call: int = 0) -> Any:
        ipu, seed = self.config.ipu, self.config.seed
        rows = training_rows(len(self.data.train), seed, epoch)
        rows = rows[first_call * ipu.combined_batch : self.steps.calls_in(epoch) * ipu.combined_batch]
        return self._loader("train", rows, self.training_options, ipu.micro_batch, ipu.async_loading, (seed, epoch))

    def evaluation_loader(self) -> Any:
        ipu = self.config.ipu
        rows = evaluation_rows(len(self.data.val), ipu.micro_batch * ipu.replicas * ipu.evaluation_iterations)
        return self._loader("val", rows, self.inference_options, self._evaluation_micro_batch, False, draw=None)

    @contextlib.contextmanager
    def closing_loaders(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._open_loaders:
                self._open_loaders.popitem()[1].terminate()

    def _loader(
        self, split: str, rows: np.ndarray, options: Any, micro_batch: int, ahead: bool, draw: tuple[int, int] | None
    ) -> Any:
        """It closes the split's previous loader."""
        if split in self._open_loaders:
            self._open_loaders.pop(split).terminate()
        rows = own_rows(rows, micro_batch * self.own_replicas)
        make: Any = loader if isinstance(self.data, ImageData) else own_loader
        self._open_loaders[split] = make(getattr(self.data, split), rows, options, micro_batch, ahead, draw=draw)
        return self._open_loaders[split]
