"""`trainer=tensorflow`: a Keras model in `ipu.loops.repeat`, or in a pipeline.

The model starts from its PyTorch twin's weights and ends in them, so a run's files do not depend on its trainer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import re
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf
import torch

from ipu_core import backend, processes
from ipu_core.assembly.components import Data
from ipu_core.assembly.network import build_network
from ipu_core.assembly.precision import cast_weights
from ipu_core.assembly.survey import lay_out_twin
from ipu_core.config import Config, InputError
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData
from ipu_core.data.images.loading import Batches, batches
from ipu_core.data.order import evaluation_rows, training_rows
from ipu_core.data.workers import worker_count
from ipu_core.models import keras as twins
from ipu_core.runs.storage import Content
from ipu_core.runs.tensor_files import in_pieces
from ipu_core.tasks.mixup import mixup_coefficient
from ipu_core.tasks.scores import score
from ipu_core.training.distributed import all_rows, own_rows
from ipu_core.training.loop import Diverged, Monitor

from .tensorflow_programs import Loops, Program, configure_ipus, placing_variables

_RANDOM_CALLS = "random_calls"


class TensorFlowTrainer:
    def __init__(
        self, config: Config, data: Data, steps: Steps, weights: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        if not isinstance(data, ImageData):
            raise InputError(
                f"trainer=tensorflow cannot read the Datasets of {config.data.target}. Use trainer=poptorch."
            )
        self.config = config
        self.data = data
        self.steps = steps
        self._twin, self.pretrained_notes = build_network(config, data, weights)
        self._group = processes.current()
        self._group.broadcast_(self._twin.state_dict().values())
        self._rows_in_turn = config.ipu.micro_batch * config.ipu.replicas // self._group.size
        cast_weights(self._twin, config.precision)
        self.layout = lay_out_twin(self._twin, config, data)
        self.layers_per_ipu = self.layout.layers_per_ipu

        sizes = {name: (each.numel(), each.requires_grad) for name, each in self._twin.named_parameters()}
        trained = [name for name, (_, is_trained) in sizes.items() if is_trained]
        self.parameter_count = sum(size for size, _ in sizes.values())
        self.trained_parameter_count = sum(sizes[name][0] for name in trained)
        configure_ipus(config)  # First, since the variables are made on the configured device.
        with placing_variables():
            self.model = _keras_model(config, data)
            self._loops = Loops(config, data, self.model, trained, self.layers_per_ipu)
        self.model.set_torch_weights({name: value.numpy() for name, value in self._twin.state_dict().items()})
        self._system = backend.tensorflow_system()

    def fit(self, monitor: Monitor) -> None:
        with contextlib.ExitStack() as programs, self._trapping(monitor):
            monitor.begin_compile()
            training = programs.enter_context(self._program(self._loops.training, counting=True))
            evaluation = programs.enter_context(self._program(self._loops.evaluation))
            monitor.end_compile()
            for epoch in monitor.epochs_left:
                monitor.begin_epoch()
                self._train_epoch(training, self._training_batches(epoch, monitor.calls_done_in_epoch), monitor)
                monitor.record_scores(self._score(evaluation, monitor))

    def evaluate(self) -> dict[str, Any]:
        with self._program(self._loops.evaluation) as evaluation:
            return self._score(evaluation)

    def serialized_weights(self) -> Content:
        self._twin.load_state_dict({name: torch.tensor(value) for name, value in self.model.torch_weights().items()})
        return in_pieces(self._twin.state_dict())

    def serialized_state(self) -> Content:
        state = {name: torch.tensor(variable.numpy()) for name, variable in self._loops.optimizer.state.items()}
        random = {_RANDOM_CALLS: torch.tensor(self._system.calls)} if self._system else {}
        return in_pieces({**state, **random})

    def restore(self, state: Mapping[str, torch.Tensor], runtime: Mapping[str, Any]) -> None:
        for name, variable in self._loops.optimizer.state.items():
            variable.assign(state[name].numpy())
        if self._system:
            self._system.calls = int(state[_RANDOM_CALLS])

    def _train_epoch(self, program: Program, calls: Batches, monitor: Monitor) -> None:
        with program.reading(calls, self._mixups(monitor.step + 1)) as arrivals:
            for _ in arrivals:
                monitor.data_arrived()
                self._train(program, monitor)

    def _mixups(self, first_step: int) -> Iterator[list[float]]:
        alpha, seed, per_call = self.config.mixup_alpha, self.config.seed, self.steps.per_call
        for start in itertools.count(first_step, per_call):
            yield [mixup_coefficient(alpha, seed, step) for step in range(start, start + per_call)] if alpha else [1.0]

    def _train(self, program: Program, monitor: Monitor) -> None:
        config, per_call = self.config, self.steps.per_call
        rate = config.optimizer.arguments["lr"] * self.steps.rate_factor(monitor.step)
        _, losses, accuracies, scales = program(rate)
        shares = self._system.take_shares(per_call) if self._system else []
        numerics = [
            {"loss_scale": float(scale[0]), **each} for scale, each in zip(scales.reshape(per_call, -1), shares)
        ]
        if self._system:
            monitor.record_runtime({"threads": tf.config.threading.get_intra_op_parallelism_threads()})
        monitor.record_metrics(rate, {"loss": losses, "accuracy": accuracies}, numerics)

    def _score(self, program: Program, monitor: Monitor | None = None) -> dict[str, Any]:
        ipu, val = self.config.ipu, self.data.val
        call = ipu.micro_batch * ipu.replicas * ipu.evaluation_iterations
        rows, call = own_rows(evaluation_rows(len(val), call), self._rows_in_turn), call // self._group.size
        self._take_first_replicas_statistics()
        logits = []
        with program.reading(batches(val, rows, call)) as arrivals:
            for _ in arrivals:
                if monitor:
                    monitor.stop_if_signalled()
                logits.append(program()[0].reshape(call, -1))
        return score(all_rows(np.concatenate(logits), self._rows_in_turn)[: len(val)], val.labels)

    def _take_first_replicas_statistics(self) -> None:
        """Batch norm's, which are the ones that a run saves."""
        if self._group.size > 1:
            buffers = dict(self._twin.named_buffers())
            variables = [variable for name, variable in self.model.named_variables().items() if name in buffers]
            values = [torch.tensor(each.numpy()) for each in variables]
            self._group.broadcast_(values)
            for variable, value in zip(variables, values):
                variable.assign(value.numpy())

    def _training_batches(self, epoch: int, first_call: int) -> Batches:
        ipu, seed, split = self.config.ipu, self.config.seed, self.data.train
        if ipu.async_loading:
            split = dataclasses.replace(split, workers=max(1, worker_count(split.workers)))
        rows = training_rows(len(split), seed, epoch)
        rows = rows[first_call * ipu.combined_batch : self.steps.calls_in(epoch) * ipu.combined_batch]
        return batches(
            split, own_rows(rows, self._rows_in_turn), ipu.combined_batch // self._group.size, draw=(seed, epoch)
        )

    def _program(self, build: Callable[..., Any], counting: bool = False) -> contextlib.closing[Program]:
        with self._system.counting_rounding() if self._system and counting else contextlib.nullcontext():
            return contextlib.closing(Program(build, self.config.ipu.micro_batch, self.data))

    @contextlib.contextmanager
    def _trapping(self, monitor: Monitor) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            trap = re.search(r"floating[- ]point exception[^\]\n]*", error.message, re.IGNORECASE)
            if self.config.precision.exceptions and trap:
                raise Diverged(f"{trap[0]} It came in the call after step {monitor.step}.") from error
            raise


def _keras_model(config: Config, data: ImageData) -> twins.Staged:
    """The keys that the twin does not take concern only the initial weights, and which of them are trained."""
    kind = getattr(twins, config.model.target.rpartition(".")[2])
    taken = inspect.signature(kind.__init__).parameters  # The class's own signature is, in Keras 2, that of `__new__`.
    arguments = {name: value for name, value in config.model.arguments.items() if name in taken}
    precision, policies = config.precision, tf.keras.mixed_precision
    previous = policies.global_policy()
    policies.set_global_policy(precision.compute if precision.compute == precision.weights else "mixed_float16")
    try:
        return kind(data.channels, data.image_size, len(data.classes), **arguments)
    finally:
        policies.set_global_policy(previous)
