"""`trainer=tensorflow`: a Keras model in `ipu.loops.repeat`, or in a pipeline.

The model starts from its PyTorch twin's weights and ends in them, so a run's files do not depend on its trainer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from typing import TYPE_CHECKING, Any, Generator, Iterator, Mapping, cast

import numpy as np
import tensorflow as tf
import torch

from ipu_core import backend, processes
from ipu_core.assembly.assemble import build_task
from ipu_core.assembly.monitored import check_monitor
from ipu_core.assembly.network import build_network
from ipu_core.assembly.precision import cast_weights
from ipu_core.assembly.survey import lay_out_twin
from ipu_core.config import Config, InputError
from ipu_core.config.schema import Component, Precision
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData
from ipu_core.data.images.loading import batches
from ipu_core.data.order import evaluation_rows, rows_of_calls
from ipu_core.data.sharding import all_rows, own_rows
from ipu_core.data.workers import worker_count
from ipu_core.interfaces import CallResult, Data, FloatingPointTrap
from ipu_core.models import keras as twins
from ipu_core.models.averaging import WeightAverage
from ipu_core.tasks.classification import Classifier
from ipu_core.tasks.mixup import mixup_coefficient
from ipu_core.tasks.scores import Scorer

from .tensorflow_loss import Loss
from .tensorflow_programs import Loops, Program, configure_ipus, placing_variables

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop

_RANDOM_CALLS = "random_calls"


class TensorFlowTrainer:
    """A `Trainer`, whose `model` is the PyTorch twin."""

    resumes_at_evaluation = False

    def __init__(
        self, config: Config, data: Data, steps: Steps, weights: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        if not data.images():
            raise InputError(
                f"trainer=tensorflow cannot read the Datasets of {config.data.target}. Use trainer=poptorch."
            )
        self.config, self.data, self.steps = config, data.images(), steps
        self.model, pretrained = build_network(config.model, config.seed, data, weights)
        # For its work on the host. The config's checks allow no other task.
        self._task = cast(Classifier, build_task(self.model, data, config))
        check_monitor(self._task, config, len(data.val) > 0)
        self._loss = Loss(self._task)
        self.notes = {"Pretrained": "\n".join(pretrained), "Task": self._task.plan_note()}
        self._group = processes.current()
        self._group.broadcast_(self.model.state_dict().values())
        self._rows_in_turn = config.ipu.micro_batch * config.ipu.replicas // self._group.size
        cast_weights(self.model, config.precision)
        self.layout = lay_out_twin(self.model, config, data)

        trained = [name for name, each in self.model.named_parameters() if each.requires_grad]
        configure_ipus(config)  # First, since the variables are made on the configured device.
        with placing_variables():
            self._keras = _keras_model(config.model, config.precision, self.data)
            self._loops = Loops(config, self.data, self._keras, self._loss, trained, self.layout.layers_per_ipu)
        self._write_keras()
        self._average = WeightAverage(self.model)
        self._system = backend.tensorflow_system()

    def fit(self, loop: Loop) -> None:
        with contextlib.ExitStack() as programs, self._raising_traps():
            with loop.compiling():
                training = programs.enter_context(self._program(training=True))
                evaluation = programs.enter_context(self._program(training=False))
            loop.run(
                functools.partial(self._feed, training),
                lambda _: self._train(training, loop.step),
                lambda: self._score(evaluation, "val", loop),
            )

    def evaluate(self, split: str = "val") -> dict[str, Any]:
        with self._raising_traps(), self._program(training=False) as evaluation:
            return self._score(evaluation, split, None)

    def average_weights(self, decay: float) -> None:
        self._read_keras()
        self._average.update(decay)

    def take_weights(self, weights: Mapping[str, torch.Tensor] | None) -> None:
        self._average.clear()
        if weights is not None:
            self.model.load_state_dict(weights)
        self._group.broadcast_(self.model.state_dict().values())
        self._write_keras()

    def weights(self) -> Mapping[str, torch.Tensor]:
        self._read_keras()
        return self._average.weights()

    def state_dict(self) -> Mapping[str, torch.Tensor]:
        state = {name: torch.tensor(variable.numpy()) for name, variable in self._loops.optimizer.state.items()}
        state.update(self._average.state_dict())
        return {**state, **({_RANDOM_CALLS: torch.tensor(self._system.calls)} if self._system else {})}

    def load_state_dict(self, state: dict[str, torch.Tensor], runtime: Mapping[str, Any]) -> None:
        for name, variable in self._loops.optimizer.state.items():
            variable.assign(state[name].numpy())
        if self._system:
            self._system.calls = int(state[_RANDOM_CALLS])
        self._average.take_state(state)
        self._write_keras()

    def _read_keras(self) -> None:
        self.model.load_state_dict({name: torch.tensor(value) for name, value in self._keras.torch_weights().items()})

    def _write_keras(self) -> None:
        self._keras.set_torch_weights({name: value.numpy() for name, value in self.model.state_dict().items()})

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        """Both programs use the same variables, so these hold the average while it is scored."""
        self._read_keras()
        try:
            with self._average.holding(average=True):
                self._group.broadcast_(self.model.buffers())
                self._write_keras()
                yield
        finally:
            self._write_keras()

    def _feed(self, program: Program, epoch: int, first_call: int) -> Generator[Any, None, None]:
        """Yields as each call's samples reach the program's infeed."""
        ipu, seed, split = self.config.ipu, self.config.seed, self.data.train
        if ipu.async_loading:
            split = dataclasses.replace(split, workers=max(1, worker_count(split.workers)))
        rows = rows_of_calls(self.data, seed, self.steps, epoch, first_call)
        own = own_rows(rows, self._rows_in_turn)
        calls = batches(split, own, ipu.combined_batch // self._group.size, draw=(seed, epoch))
        first_step = epoch * self.steps.per_epoch + first_call * self.steps.per_call + 1
        with program.reading(calls, self._scalars(rows, first_step)) as arrivals:
            yield from arrivals

    def _scalars(self, rows: np.ndarray, first_step: int) -> Iterator[list[Any]]:
        """For each call: its steps' mixup shares and, with class weights, their scales."""
        alpha, seed, per_call = self.config.mixup_alpha, self.config.seed, self.steps.per_call
        for number, call in enumerate(rows.reshape(-1, per_call, self.config.ipu.global_batch)):
            steps = range(first_step + number * per_call, first_step + (number + 1) * per_call)
            mixups = [mixup_coefficient(alpha, seed, step) for step in steps] if alpha else [1.0]
            weighted = self._loss.weights is not None
            yield [mixups, self._loss.step_scales(self.data.train.labels[call])] if weighted else [mixups]

    def _train(self, program: Program, steps_done: int) -> CallResult:
        per_call, rate = self.steps.per_call, self.config.optimizer.arguments["lr"] * self.steps.rate_factor(steps_done)
        _, losses, accuracies, scales = program(rate)
        shares = self._system.take_shares(per_call) if self._system else []
        rounding = [
            {"loss_scale": float(scale[0]), **each} for scale, each in zip(scales.reshape(per_call, -1), shares)
        ]
        runtime = {"threads": tf.config.threading.get_intra_op_parallelism_threads()} if self._system else {}
        return CallResult(rate, {"loss": losses, "accuracy": accuracies}, rounding, runtime)

    def _score(self, program: Program, split: str, loop: Loop | None) -> dict[str, Any]:
        val, call = getattr(self.data, split), self.config.ipu.evaluation_batch
        rows, call = own_rows(evaluation_rows(len(val), call), self._rows_in_turn), call // self._group.size
        self._take_first_replicas_statistics()
        scorer = Scorer(self._task, len(val), lambda own: all_rows(own, self._rows_in_turn))
        averaged = self._averaged() if self._average else contextlib.nullcontext()
        with averaged, program.reading(batches(val, rows, call)) as arrivals:
            for _, own in zip(arrivals, rows.reshape(-1, call)):
                if loop:
                    loop.notify("on_evaluation_batch")
                logits = torch.tensor(program()[0].reshape(call, -1))
                scorer.add(self._task.sample_scores(logits, (None, torch.tensor(val.labels[own]))))
        return scorer.scores(split)

    def _take_first_replicas_statistics(self) -> None:
        """Batch norm's, which are the ones that a run saves."""
        if self._group.size > 1:
            buffers = dict(self.model.named_buffers())
            variables = [variable for name, variable in self._keras.named_variables().items() if name in buffers]
            values = [torch.tensor(each.numpy()) for each in variables]
            self._group.broadcast_(values)
            for variable, value in zip(variables, values):
                variable.assign(value.numpy())

    def _program(self, training: bool) -> contextlib.closing[Program]:
        build = self._loops.training if training else self._loops.evaluation
        scalars = 2 if training and self._loss.weights is not None else 1
        with self._system.counting_rounding() if self._system and training else contextlib.nullcontext():
            return contextlib.closing(Program(build, self.config.ipu.micro_batch, self.data, scalars))

    @contextlib.contextmanager
    def _raising_traps(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            trap = re.search(r"floating[- ]point exception[^\]\n]*", error.message, re.IGNORECASE)
            if self.config.precision.exceptions and trap:
                raise FloatingPointTrap(trap[0]) from error
            raise


def _keras_model(model: Component, precision: Precision, data: ImageData) -> twins.Staged:
    """The keys that the twin does not take concern only the initial weights, and which of them are trained."""
    kind = getattr(twins, model.target.rpartition(".")[2])
    taken = inspect.signature(kind.__init__).parameters  # The class's own signature is, in Keras 2, that of `__new__`.
    arguments = {name: value for name, value in model.arguments.items() if name in taken}
    policies = tf.keras.mixed_precision
    previous = policies.global_policy()
    policies.set_global_policy(precision.compute if precision.compute == precision.weights else "mixed_float16")
    try:
        return kind(data.channels, data.image_size, len(data.classes), **arguments)
    finally:
        policies.set_global_policy(previous)
