"""A compiled model: the graph, the device's copy of the weights, and the loop over micro batches."""

from __future__ import annotations

import contextlib
from typing import ContextManager, Sequence

import torch
from torch import Tensor

from .._compiler import fusion, graphs
from .._compiler.trace import Trace
from .._compiler.tune import tune
from ..options import Options
from .outputs import OutputPlan, Outputs
from .random_state import RandomState
from .updater import Updater

_DEVICE_DTYPES = {torch.float64: torch.float32}


class Program:
    """Stages and local replicas take turns on one device. Replicas share the weights, not the buffers."""

    def __init__(self, trace: Trace, options: Options, updater: Updater | None, device: torch.device) -> None:
        self.updater = updater
        self._trace = trace
        self._device = device
        self._output_plan = OutputPlan(options, training=updater is not None)
        per_iteration = options.Training.gradient_accumulation * options.replication_factor
        self._micro_batches = options.device_iterations * per_iteration
        # A round is the run of micro batches that see the same weights.
        self._round = per_iteration if updater else self._micro_batches
        self._replica_states = self._allocate_state(options.replication_factor)
        self._constants = [each.to(device, _DEVICE_DTYPES.get(each.dtype, each.dtype)) for each in trace.constants]
        self._loss_scale = torch.ones((), device=device)

        seed = torch.initial_seed() if options.random_seed is None else options.random_seed
        operations = graphs.operations(trace.graph)
        is_random = any(graphs.has_tag(node, torch.Tag.nondeterministic_seeded) for node in operations)
        self._random = RandomState(seed, device) if is_random else None

        self.fused = fusion.fusable_count(trace, self._round)
        self._function = tune(trace.graph, device)
        if self.fused > 1 and not fusion.can_run(self._rehearse):
            self.fused = 1

    def write_state(self, tensors: Sequence[Tensor]) -> None:
        first, *others = self._replica_states
        for destination, source in zip(first, tensors):
            destination.copy_(source.detach())
        for state in others:
            for index in self._trace.changed_state:
                state[index].copy_(first[index])

    def read_state(self) -> dict[int, Tensor]:
        """What the program may have changed, by place in the state. Buffers are those of replica 0."""
        return {i: self._replica_states[0][i] for i in (*self._trace.trained, *self._trace.changed_state)}

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad(), self._random_stream():
            batches = [self._upload(index, each) for index, each in enumerate(inputs)]
            outputs = Outputs(self._output_plan, self._trace.outputs, self._device)
            for start in range(0, self._micro_batches, self._round):
                self._run_round(batches, start, outputs)
            results = outputs.on_host()
        for index in self._trace.changed_inputs:
            inputs[index].detach().copy_(batches[index].view(inputs[index].shape))
        return results

    def _run_round(self, batches: list[Tensor], start: int, outputs: Outputs) -> None:
        updater, output_count = self.updater, len(self._trace.outputs)
        if updater:
            updater.begin()
            self._loss_scale.fill_(updater.loss_scale)
        for first in range(start, start + self._round, self.fused):
            results = self._step(batches, first)
            outputs.add(results[:output_count], first, self.fused)
            if updater:
                updater.accumulate(results[output_count:], self.fused > 1)
        if updater:
            updater.update()

    def _step(self, batches: list[Tensor], first: int) -> list[Tensor]:
        state = self._replica_states[first % len(self._replica_states)]

        def micro_batch(*inputs: Tensor) -> list[Tensor]:
            return self._function(*state, *inputs, self._loss_scale, *self._constants)

        if self.fused == 1:
            return micro_batch(*(batch[first] for batch in batches))
        return fusion.run_fused(micro_batch, [batch[first : first + self.fused] for batch in batches])

    def _rehearse(self) -> None:
        like = self._trace.inputs
        zeros = [torch.zeros(self.fused, *each.shape, dtype=each.dtype, device=self._device) for each in like]
        with torch.no_grad(), RandomState(0, self._device).in_use() if self._random else contextlib.nullcontext():
            self._step(zeros, 0)

    def _upload(self, index: int, tensor: Tensor) -> Tensor:
        like = self._trace.inputs[index]
        if tensor.dtype == torch.int64:
            tensor = tensor.int()  # The IPU is sent only the low 32 bits.
        tensor = tensor.detach().to(self._device, like.dtype, copy=index in self._trace.changed_inputs)
        return tensor.contiguous().view(self._micro_batches, *like.shape)

    def _allocate_state(self, replicas: int) -> list[list[Tensor]]:
        trained = dict(zip(self._trace.trained, self.updater.weights)) if self.updater else {}
        shared = [
            trained[index] if index in trained else torch.zeros(like.shape, dtype=like.dtype, device=self._device)
            for index, like in enumerate(self._trace.state)
        ]
        private = self._trace.changed_state
        return [[each.clone() if i in private else each for i, each in enumerate(shared)] for _ in range(replicas)]

    def _random_stream(self) -> ContextManager[None]:
        return self._random.in_use() if self._random else contextlib.nullcontext()
