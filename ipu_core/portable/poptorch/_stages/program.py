"""A compiled model of which this process runs some stages, while the others of its pipeline run the rest."""

from __future__ import annotations

import hashlib
import time
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, fx

from ipu_core import processes

from .._compiler import fusion
from .._compiler.graphs import results
from .._compiler.loops import is_mark
from .._compiler.lower import with_rounding
from .._compiler.trace import Trace
from .._runtime.outputs import Outputs
from .._runtime.program import Program, Training
from ..options import Options
from .absent import Absent
from .cut import Cut, owners_of_trained
from .draws import Draws
from .parts import PART
from .passes import Passes, Values
from .schedule import Schedule
from .updater import StageUpdater


class Timed(NamedTuple):
    """One pass over one micro batch, by the clock of its host."""

    micro_batch: int
    backward: bool
    start: float
    end: float


class StageProgram(Program):
    """It runs one micro batch at a time. `fused` is how many one process would fuse, which decides the bits.

    Every process has all the inputs, outputs and buffers. Of the weights, it has those that its module has. The
    first process to use a trained one updates it, and sends it to any other that has a copy.
    """

    updater: StageUpdater | None

    def __init__(self, host: Sequence[Tensor], trace: Trace, options: Options, *arguments: Any) -> None:
        """`host` has the module's own tensors."""
        self._spread = options.Distributed._spread
        self._group: Any = processes.across_stages()
        self._check(trace, options)
        self._absent = {place: each for place, each in enumerate(host) if isinstance(each, Absent)}
        self._owners = owners_of_trained(trace, self._spread)
        self.timed: list[Timed] = []  # This process's passes in the last round.
        self._kept: dict[int, Values] = {}
        self._drawn: dict[int, Values] = {}
        super().__init__(trace, options, *arguments)

    def write_state(self, tensors: Sequence[Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            if place not in self._absent:
                self.write_tensor(place, tensor)

    def read_state(self) -> dict[int, Tensor]:
        return {place: each for place, each in super().read_state().items() if place not in self._absent}

    def _check(self, trace: Trace, options: Options) -> None:
        assert self._group.size == self._spread.processes, "The processes have not been arranged in pipelines."
        refused = {
            "for_loop or cond": any(map(is_mark, trace.calls)),  # type: ignore[arg-type]
            "a forward pass that changes its inputs in place": trace.changed_inputs,
            "a forward pass that changes a weight in place": any(
                place < trace.parameter_count for place in trace.changed_state
            ),
            "Options.anchorTensor": options.anchored_tensors,
            "a model whose processes trace different operations, as when forward makes an unseeded choice or reads "
            "weights through a list of its own": len(set(self._group.gather_json(_digest(trace.graph)))) > 1,
        }
        for what in (what for what, is_used in refused.items() if is_used):
            raise self._spread.refusal(what)

    def _new_updater(self, training: Training, *arguments: Any) -> StageUpdater:
        own = {self._trace.state_names[place] for place, owner in self._owners.items() if owner == self._group.rank}
        return StageUpdater(own, self._group, *training, *arguments)

    def _allocate_state(self, replicas: int) -> list[list[Tensor]]:
        trained = zip(self._trace.trained, self.updater.weights if self.updater else ())
        held = {place: weight for place, weight in trained if self._owners[place] == self._group.rank}
        held.update({place: torch.empty(0, device=self._device) for place in self._absent})
        shared = [held[i] if i in held else self._zeros(like) for i, like in enumerate(self._trace.state)]
        private = set(self.private_state)
        return [[each.clone() if i in private else each for i, each in enumerate(shared)] for _ in range(replicas)]

    def _compile(self, trace: Trace, options: Options, device: torch.device, fused: int | None) -> None:
        spread, process = self._spread, self._group.rank
        sums = dict(zip(trace.trained, self.updater.sums if self.updater else ()))
        plain = {place for place, total in sums.items() if total is not None}
        cut = self._cut = Cut(with_rounding(trace, options, self.arithmetic), trace, spread, self._owners, plain)
        self._copies = self._find_copies()
        # The sums of the terms that this process makes of another's gradients.
        self._terms = {i: self._zeros(trace.state[i]) for i in cut.gradients[process] if self._owners[i] != process}
        own_sums = [self._terms.get(place, sums[place]) for place in cut.gradients[process]]
        self.fused = self._count_fused(options, fused)
        # Tuned as for vmap, the forward pass gives the last bits of one process that fuses. Gradients cannot.
        self._passes = Passes(cut, spread, process, device, own_sums, vmapped=(self.fused > 1, False))
        self._sums, self._numbers = sums, {place: number for number, place in enumerate(trace.trained)}
        later = set().union(*map(cut.places_read, range(1, spread.processes)))
        self._shared_inputs = [i for i in range(len(trace.inputs)) if len(trace.state) + i in later]

        own = {node for node in cut.draws if spread.process_of(node.meta[PART]) == process}
        self._draws = Draws(cut.draws, own, self.fused, spread, device)
        backward = self._backward if self.updater else None
        self._schedule = Schedule(
            self._group, self._round, self._passes.before, self._passes.after, self._forward, backward
        )

    def _find_copies(self) -> list[tuple[int, int]]:
        """The place and the process of each copy of a trained weight, once it is clear that none is missing."""
        process = self._group.rank
        for place in self._absent:
            if place in self._cut.places_read(process) or self._owners.get(place) == process:
                raise self._absent[place].refusal()
        absent = list(map(set, self._group.gather_json(list(self._absent))))
        return [
            (place, holder)
            for place, owner in self._owners.items()
            for holder, lacking in enumerate(absent)
            if holder != owner and place not in lacking
        ]

    def _count_fused(self, options: Options, saved: int | None) -> int:
        """As one process would decide it, which first tries whether vmap takes the graph."""
        if not self._is_fusable(options):
            return 1
        independent = self._round // self._stride * (1 if self.streams else options.Distributed.numProcesses)
        count = saved or fusion.best_count(self._trace, independent, self._device)
        is_taken = count > 1 and fusion.can_run(self._rehearse_fusing)
        return count if all(self._group.gather_json(is_taken)) else 1

    def _rehearse_fusing(self) -> None:
        """On one micro batch, since each would have gradients of its own."""
        passes = Passes(self._cut, self._spread, self._group.rank, self._device, (), vmapped=(True, True))
        draws = [node.meta["val"] for node in self._cut.draws]
        varying = (self._trace.inputs, draws, passes.before.forward, passes.after.backward)

        def micro_batch(inputs: Any, drawn: Any, from_before: Any, from_after: Any) -> list[Tensor]:
            given = dict(zip(self._cut.sources, (*self.replica_states[0], *inputs, self._loss_scale, *self._constants)))
            with self.arithmetic.fusing(inputs[0]):
                kept = passes.forward({**given, **dict(zip(self._cut.draws, drawn))}, from_before)[2]
                passes.backward({**given, **kept}, from_after)
            return inputs

        zeros: Any = [[self._zeros(like, 1) for like in likes] for likes in varying]
        self.arithmetic.begin_micro_batches(0, [0])
        with torch.no_grad():
            fusion.run_fused(micro_batch, zeros)

    def _upload(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each process has loaded the batch. The first one's counts, so labels fit images however those were drawn."""
        batches = super()._upload(inputs)
        for place in self._shared_inputs if self._group.rank else ():
            batches[place] = batches[place].clone()  # It may be the caller's own.
        self._group.broadcast_([batches[place] for place in self._shared_inputs])
        return batches

    def _download(self, outputs: Outputs) -> list[Tensor]:
        self._group.broadcast_(outputs.buffers, self._group.size - 1)
        for writer in sorted(set(self._cut.writers.values())):
            places = [place for place, each in self._cut.writers.items() if each == writer]
            self._group.broadcast_([state[place] for state in self.replica_states for place in places], writer)
        return super()._download(outputs)

    def _run_round(self, batches: list[Tensor], start: int, outputs: Outputs) -> None:
        updater = self.updater
        self.arithmetic.reset_tallies()
        if updater:
            self._loss_scale.fill_(updater.loss_scale)
            updater.clear_gradients()
        self._batches, self._start, self._outputs, self.timed = batches, start, outputs, []
        self._schedule.run()
        del self._batches, self._outputs
        if not updater:
            self.inference_calls += 1
            return
        loss_scale = updater.loss_scale
        self._add_terms()
        updater.update()
        for place, holder in self._copies:
            self._hand_over(self.replica_states[0][place], self._owners[place], holder)
        if self._uses_half:
            self.arithmetic.sum_tallies(self._group)
            self.statistics.append({"loss_scale": loss_scale, **self.arithmetic.shares()})

    def _forward(self, position: int, arrived: list[Tensor]) -> list[Tensor]:
        started, number = self._now(), self._start + position
        if self._cut.draws and position not in self._drawn:
            with self._random_stream(number):
                self._drawn.update(zip(range(position, self._round, self._stride), self._draws.draw()))
        given = {**self._begin(position), **self._drawn.pop(position, {})}
        leaving, outputs, kept = self._passes.forward(given, arrived)
        if self.updater:
            self._kept[position] = kept
        self._outputs.add(outputs, range(number, number + 1))
        self.timed.append(Timed(position, False, started, self._now()))
        return leaving

    def _backward(self, position: int, arrived: list[Tensor]) -> list[Tensor]:
        assert self.updater
        started, own = self._now(), {}
        leaving, gradients = self._passes.backward({**self._begin(position), **self._kept.pop(position)}, arrived)
        for place, gradient in zip(self._cut.gradients[self._group.rank], gradients):
            if place not in self._terms:
                own[self._numbers[place]] = gradient
            elif gradient is not None:  # Or else it has been added already.
                self._terms[place].add_(gradient)
        self.updater.accumulate_own(own, position)
        self.timed.append(Timed(position, True, started, self._now()))
        return leaving

    def _begin(self, position: int) -> dict[fx.Node, Tensor]:
        """Take up a micro batch's random bits. Returns the graph's arguments for it."""
        number = self._start + position
        self.arithmetic.begin_micro_batches(self.updater.steps if self.updater else self.inference_calls, [position])
        state, inputs = self.replica_states[number % len(self.replica_states)], (each[number] for each in self._batches)
        return dict(zip(self._cut.sources, (*state, *inputs, self._loss_scale, *self._constants)))

    def _add_terms(self) -> None:
        for sender, gradients in enumerate(self._cut.gradients):
            for place in (place for place in gradients if self._owners[place] != sender):
                total: Any = self._sums[place]
                is_owner = self._owners[place] == self._group.rank
                term = torch.empty_like(total) if is_owner else self._terms.get(place)
                self._hand_over(term, sender, self._owners[place])
                if is_owner:
                    total.add_(term)
        for term in self._terms.values():
            term.zero_()

    def _hand_over(self, tensor: Tensor | None, sender: int, receiver: int) -> None:
        self._group.hand_over_(tensor if self._group.rank in (sender, receiver) else None, sender, receiver)

    def _now(self) -> float:
        if self._spread.is_timed and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.time()


def _digest(graph: fx.Graph) -> str:
    """Each process cuts its own trace, and only bytes travel, so a difference could go unnoticed."""
    nodes = [
        (node.name, node.all_input_nodes, node.meta.get(PART), [(each.shape, each.dtype) for each in results(node)])
        for node in graph.nodes
    ]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()
