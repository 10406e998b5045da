"""Running a model once on shapes alone, under the executor's rules, and leaving no sign of it."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
from collections import Counter
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, fx, nn

from ipu_core.formats import Emulation

from ..poptorch import _recording
from ..poptorch._arguments import Arguments
from ..poptorch._compiler.fake_run import FakeRun
from ..poptorch._compiler.trace import trace
from ..poptorch._module_state import ModuleState
from ..poptorch._nested import fill, tensors_in
from ..poptorch._scopes import Scopes
from ..poptorch.options import Options
from ..poptorch.poptorch_core import Error
from ..strict import without_warnings
from .recorder import Recorder, aten, element_bytes
from .survey import Survey, Weight

_ONLY_PASS_ON = (aten.add, aten._to_copy, aten.cat, aten.clone)
_MOST_STAGES = 1024


def take_survey(
    model: nn.Module,
    forward: Callable[..., Any],
    micro_batch: Sequence[Any],
    starts: Sequence[nn.Module] = (),
    labelled: Mapping[nn.Module, str] | None = None,
    emulation: Emulation | None = None,
) -> Survey:
    """`forward(*micro_batch)` computes a loss with the model's weights. They and the inputs may be meta tensors.

    Part n begins when `starts[n - 1]` is called or, without `starts`, with the model's nth block. A segment begins
    when a `labelled` module ends.
    """
    recorder, state = Recorder(Scopes(emulation)), ModuleState(model)
    run = FakeRun(model, state, tensors_in(micro_batch), training=True)
    tensors, fakes, trainable = run.real_state, run.state, run.trainable
    marks = _Marks(recorder, starts, run.real_weights)
    with _undone(model):
        for module in dict.fromkeys(starts):
            module.register_forward_pre_hook(marks.enter, prepend=True)
        for module, label in (labelled or {}).items():
            module.register_forward_hook(functools.partial(marks.leave, label))
        with run.tracing(), recorder:
            with run.forward(marks):
                forward(*fill(tuple(micro_batch), run.inputs))
            if marks.loss is None:
                raise Error("Couldn't find a loss in the graph.")
            recorder.begin_backward(marks.loss)
            found = torch.autograd.grad(marks.loss.sum(), [fakes[i] for i in trainable], allow_unused=True)
    gradients = {index: each for index, each in zip(trainable, found) if each is not None}
    users = [tuple(sorted(recorder.users[id(each)])) for each in fakes]
    weights = [
        Weight(name, id(each), each.numel(), element_bytes(each), i < state.parameter_count, i in gradients, users[i])
        for i, (name, each) in enumerate(zip(state.names, tensors))
    ]
    for place in (*map(recorder.place_of, fakes), *_gradient_places(recorder, list(gradients.values()))):
        recorder.sizes[place] = 0
    return Survey(
        recorder.operations,
        recorder.sizes,
        recorder.segments,
        weights,
        marks.entries,
        marks.own_blocks,
        run.breaches,
        run.warnings,
    )


def rehearse_inference(model: nn.Module, forward: Callable[..., Any], micro_batch: Sequence[Any]) -> None:
    """Trace `forward(*micro_batch)` in evaluation mode, for the errors of an inference executor."""
    with _undone(model), without_warnings():
        for module in model.modules():
            module.training = False  # Not eval(), since a module's own `train` may change its real weights.
        calling = _Calling(model, forward)
        arguments = Arguments(inspect.signature(calling.forward), micro_batch, {}, 1, "1")
        any_pipeline = Options().deviceIterations(_MOST_STAGES).autoRoundNumIPUs(True)
        any_pipeline.Distributed.disable()  # Or it would take Open MPI's processes for replicas.
        trace(calling, ModuleState(calling), arguments, any_pipeline, training=False)


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


class _Marks(_recording.Recording):
    def __init__(self, recorder: Recorder, starts: Sequence[nn.Module], real_weights: Any) -> None:
        super().__init__(fx.Graph(), True, real_weights)
        self._recorder, self.scopes = recorder, recorder.scopes
        self._starts = starts
        self.loss: Tensor | None = None
        self.entries: Counter[int] = Counter()
        self.own_blocks: list[tuple[str, int | None]] = []

    def enter(self, module: nn.Module, inputs: Any) -> None:
        parts = [part for part, each in enumerate(self._starts, start=1) if each is module]
        self.entries.update(parts)
        later = [part for part in parts if part > self._recorder.segments[-1].part]
        if later:
            self._recorder.begin_segment("part", later[0])

    def leave(self, label: str, *hook_arguments: Any) -> None:
        self._recorder.begin_segment(label)

    def begin_block(self, user_id: str | None, ipu_id: int | None) -> None:
        super().begin_block(user_id, ipu_id)
        self.own_blocks.append((str(self.blocks[-1].block_id), ipu_id))
        if not self._starts:
            self._recorder.begin_segment("part", len(self.own_blocks))

    def position(self) -> int:
        return len(self._recorder.operations)

    def operations_since(self, position: int) -> list[Any]:
        return [each.function for each in self._recorder.operations[position:]]

    def mark_checkpoint(self) -> None:
        self._recorder.begin_segment("checkpoint")

    def mark_serialized(self, whole: Tensor, pieces: int) -> None:
        self._recorder.serialize_last_product(whole, pieces)

    def mark_loss(self, value: Tensor) -> Tensor:
        self.loss = value  # In a model that compiles, every other mark feeds the last.
        return value.clone()


def _gradient_places(recorder: Recorder, gradients: list[Tensor]) -> set[int]:
    """With their terms, each of which an IPU adds straight into the accumulator."""
    places = set(map(recorder.place_of, gradients))
    for operation in reversed(recorder.operations):
        if operation.function.overloadpacket in _ONLY_PASS_ON and not places.isdisjoint(operation.makes):
            places.update(operation.reads)
    return places


@contextlib.contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Put back the global generators, each module's attributes, and what its lists, dicts and generators held."""
    tables = [vars(module) for module in model.modules()]
    attributes = [value for table in tables for value in table.values()]
    containers = [each for each in attributes if isinstance(each, (list, set, dict))]
    saved = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in (*tables, *containers)]
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for each in attributes:
            if type(each) is random.Random:
                undo.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState):
                undo.callback(each.set_state, each.get_state())
            elif isinstance(each, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", copy.deepcopy(each.bit_generator.state))
        try:
            yield
        finally:
            for container, contents in saved:
                _refill(container, contents)


def _refill(container: Any, contents: Any) -> None:
    def identities(value: Any) -> list[int]:
        return [*map(id, value), *map(id, value.values() if isinstance(value, dict) else ())]

    if len(container) != len(contents) or (contents and identities(container) != identities(contents)):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
