"""A compiled model: the graph, the device's copy of the weights, and the loop over micro batches."""

from __future__ import annotations

import contextlib
import time
from typing import Any, ContextManager, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_core.numerics import round_half_

from .._compiler import fusion, graphs
from .._compiler.graphs import held_dtype
from .._compiler.lower import lower
from .._compiler.partials import half_partials_kinds
from .._compiler.trace import Trace
from .._host_settings import without_host_settings
from .._logging import logger
from .._optimizer_settings import OptimizerSettings
from ..options import Options
from ..poptorch_core import Error
from .anchors import Anchors
from .arithmetic import Arithmetic
from .inputs import Inputs
from .loss_scale import AutomaticLossScale
from .outputs import OutputPlan, Outputs
from .random_state import RandomState
from .replicas import all_replicas, own_replicas
from .rules import Rule
from .updater import Updater


class Training(NamedTuple):
    parameters: dict[str, Tensor]  # Those with a gradient.
    settings: OptimizerSettings
    rule: Rule


class Program:
    """Stages and local replicas take turns on one device. Replicas share the weights, not the buffers."""

    def __init__(
        self,
        trace: Trace,
        options: Options,
        training: Training | None,
        device: torch.device,
        fused: int | None = None,
        one_stream: bool = False,
    ) -> None:
        """`one_stream` goes on from an older saved state, in which all replicas drew from one random stream."""
        self._trace = trace
        self._device = device
        self._output_plan = OutputPlan(options, training is not None)
        per_iteration = options.Training.gradient_accumulation * options.replication_factor
        self._micro_batches = options.device_iterations * per_iteration
        # A round is the run of micro batches that see the same weights.
        self._round = per_iteration if training else self._micro_batches
        self._per_iteration = per_iteration
        self.inference_calls = 0
        self._step_times: list[float] = []  # When each step of the last call began, and when the call ended.

        seed = torch.initial_seed() if options.random_seed is None else options.random_seed
        operations = graphs.operations(trace.graph)
        self.replicas, self.all_replicas = own_replicas(options), all_replicas(options)
        drawing = (self.replicas[:1] if one_stream else self.replicas) if any(map(graphs.is_random, operations)) else ()
        self.streams = [RandomState(seed, replica, device) for replica in drawing]
        # Fused micro batches draw from one stream, so they must be one replica's, which come at this stride.
        self._stride = len(self.streams) or 1
        self.arithmetic = Arithmetic(options, seed)
        self._inputs = Inputs(trace, options, seed, device)
        self.anchors = Anchors(trace, options, training is not None, self.arithmetic, device)
        self._uses_half = bool(self.arithmetic.emulation) or any(map(graphs.is_half, operations))
        if self._uses_half:
            round_half_(torch.zeros(1, device=device))  # The kernels' first build belongs to compile time.
        # For each update of the last call, if the model has half values: what rounding did to them.
        self.statistics: list[dict[str, float]] = []

        self.updater = training and self._new_updater(
            training, options, self.arithmetic, _automatic_scale(trace, options), device
        )
        if self.updater and trace.loss_dtype == torch.half and self.updater.loss_scale > torch.finfo(torch.half).max:
            logger.warning("The loss is a half, in which loss_scaling saturates at 65504: updates will be too small.")
        self.private_state = [index for index in trace.changed_state if index not in trace.trained]
        self.replica_states = self._allocate_state(options.replication_factor)
        self._constants = [each.to(device, held_dtype(each.dtype)) for each in trace.constants]
        self._loss_scale = torch.ones((), device=device)
        self._compile(trace, options, device, fused)

    def _new_updater(self, training: Training, *arguments: Any) -> Updater:
        return Updater(*training, *arguments)

    def _is_fusable(self, options: Options) -> bool:
        # The kernels for half partials, and the checks for exceptions, take one micro batch.
        half_partials = self._uses_half and half_partials_kinds(options)
        return not half_partials and not self.arithmetic.traps and fusion.is_fusable(self._trace)

    def _compile(self, trace: Trace, options: Options, device: torch.device, fused: int | None) -> None:
        fusable = self._is_fusable(options)
        self.fused = (fused or fusion.best_count(trace, self._round // self._stride, device)) if fusable else 1
        sums = self.updater.sums if self.updater and not self.anchors.wanted else []
        self._function = lower(trace, options, self.arithmetic, device, self.fused > 1, sums)
        if self._round // self._stride % self.fused or (self.fused > 1 and not fusion.can_run(self._rehearse)):
            self.fused = 1
            # As a resumed run will lower it, which is told not to try fusing.
            self._function = lower(trace, options, self.arithmetic, device, False, sums)
        if fused not in (None, 1) and not fusable:  # An earlier release fused more kinds of graph.
            logger.warning(
                f"The saved run fused {fused} micro batches at a time, but this model's must now run one at a time. "
                "Random draws and the last bits of sums will differ from an unbroken run's."
            )
        elif fused not in (None, self.fused):
            raise Error(f"The saved run fused {fused} micro batches at a time, which this program cannot.")
        span = self.fused * self._stride
        self._steps = [  # The micro batches of a round that run at once.
            range(start + offset, start + span, self._stride)
            for start in range(0, self._round, span)
            for offset in range(self._stride)
        ]

    def write_state(self, tensors: Sequence[Tensor]) -> None:
        first, *others = self.replica_states
        for destination, like, source in zip(first, self._trace.state, tensors):
            _with_memory(destination, like).copy_(source.detach())
        for state in others:
            for index in self._trace.changed_state:
                state[index].copy_(first[index])

    def write_tensor(self, index: int, tensor: Tensor) -> None:
        for state in self.replica_states:
            _with_memory(state[index], self._trace.state[index]).copy_(tensor.detach())

    def release_unchanging_state(self) -> None:
        """Until it is next written. So a detached inference model holds no second copy of the weights."""
        changing = self.read_state()
        for index, tensor in enumerate(self.replica_states[0]):
            if index not in changing:
                tensor.set_()  # type: ignore[call-overload]

    def read_state(self) -> dict[int, Tensor]:
        """What the program may have changed, by place in the state. Buffers are those of replica 0."""
        return {i: self.replica_states[0][i] for i in (*self._trace.trained, *self._trace.changed_state)}

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        quiet = fusion.without_fallback_warnings() if self.fused > 1 else contextlib.nullcontext()
        neutral = without_host_settings(self._device)
        with torch.inference_mode(False), torch.no_grad(), quiet, neutral:
            if self.updater:
                self.updater.start_alike()
            self.statistics = []
            self._step_times = []
            batches = self._upload(inputs)
            self.anchors.begin_call()
            outputs = Outputs(self._output_plan, self._trace.outputs, self.arithmetic, self._device)
            for start in range(0, self._micro_batches, self._round):
                self._run_round(batches, start, outputs)
            results = self._download(outputs)
            self.anchors.end_call()
        self._inputs.write_back(batches, inputs)
        self._step_times.append(time.perf_counter())
        return results

    def iteration_seconds(self) -> list[float]:
        """How long each device iteration of the last call took. Fused micro batches share their step's time."""
        times = self._step_times
        each = [(end - start) / self.fused for start, end in zip(times, times[1:]) for _ in range(self.fused)]
        return [sum(each[first : first + self._per_iteration]) for first in range(0, len(each), self._per_iteration)]

    def _upload(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._inputs.upload(inputs)

    def _download(self, outputs: Outputs) -> list[Tensor]:
        return outputs.on_host()

    def _run_round(self, batches: list[Tensor], start: int, outputs: Outputs) -> None:
        updater, output_count = self.updater, len(self._trace.outputs)
        self.arithmetic.reset_tallies()
        if updater:
            self._loss_scale.fill_(updater.loss_scale)
            updater.clear_gradients()
        for positions in self._steps:
            numbers = range(start + positions.start, start + positions.stop, positions.step)
            self._step_times.append(time.perf_counter())
            count = updater.steps if updater else self.inference_calls
            self.arithmetic.begin_micro_batches(count, positions)
            with self._random_stream(numbers[0]):
                results = self._step(batches, numbers)
            outputs.add(results[:output_count], numbers)
            if self.anchors.wanted:
                state = self.replica_states[numbers[0] % len(self.replica_states)]
                self.anchors.add_step(state, results[output_count:], self._loss_scale, numbers)
            if updater:
                updater.accumulate(results[output_count:], positions)
        if not updater:
            self.inference_calls += 1
            return
        loss_scale = updater.loss_scale
        updater.update()
        if self.anchors.wanted:
            self.anchors.add_update(self.replica_states[0], range(start, start + self._round))
        if self._uses_half:
            self.statistics.append({"loss_scale": loss_scale, **self.arithmetic.shares()})

    def _step(self, batches: list[Tensor], numbers: range) -> list[Tensor]:
        first = numbers[0]
        state = self.replica_states[first % len(self.replica_states)]

        def micro_batch(*inputs: Tensor) -> list[Tensor]:
            return self._function(*state, *inputs, self._loss_scale, *self._constants)

        def fused_micro_batch(*inputs: Tensor) -> list[Tensor]:
            with self.arithmetic.fusing(inputs[0]):
                return micro_batch(*inputs)

        if self.fused == 1:
            return micro_batch(*(batch[first] for batch in batches))
        return fusion.run_fused(fused_micro_batch, [batch[first : numbers.stop : numbers.step] for batch in batches])

    def _rehearse(self) -> None:
        zeros = [self._zeros(like, self.fused) for like in self._trace.inputs]
        self.arithmetic.begin_micro_batches(0, range(self.fused))
        with torch.no_grad(), RandomState(0, 0, self._device).in_use() if self.streams else contextlib.nullcontext():
            self._step(zeros, range(self.fused))

    def _zeros(self, like: Tensor, *leading: int) -> Tensor:
        return torch.zeros((*leading, *like.shape), dtype=held_dtype(like.dtype), device=self._device)

    def _allocate_state(self, replicas: int) -> list[list[Tensor]]:
        trained = dict(zip(self._trace.trained, self.updater.weights)) if self.updater else {}
        shared = [trained[i] if i in trained else self._zeros(like) for i, like in enumerate(self._trace.state)]
        private = set(self.private_state)
        return [[each.clone() if i in private else each for i, each in enumerate(shared)] for _ in range(replicas)]

    def _random_stream(self, micro_batch: int) -> ContextManager[None]:
        return self.streams[micro_batch % self._stride].in_use() if self.streams else contextlib.nullcontext()


def _with_memory(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.resize_(like.shape)


def _automatic_scale(trace: Trace, options: Options) -> AutomaticLossScale | None:
    if not options.Training.automatic_loss_scaling or trace.loss_dtype is None:
        return None
    if not any(map(graphs.is_half, trace.gradient_nodes())):
        raise Error("Automatic loss scaling watches float16 gradients, but this model has none.")
    return AutomaticLossScale(trace.loss_dtype)
