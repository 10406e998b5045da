"""`Options.anchorTensor`: weights and gradients that are gathered from a call as its outputs are."""

from __future__ import annotations

import difflib
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from .._compiler.trace import Trace
from ..options import Options
from ..poptorch_core import Error
from .arithmetic import Arithmetic
from .outputs import OutputPlan, Outputs

_GRADIENT, _UPDATED = "Gradient___", "UpdatedVar___"
_LOSS_SCALE = "finalLossScale"


class _Source(NamedTuple):
    prefix: str
    place: int  # In the state.


class Anchors:
    """A gradient is one micro batch's own, with the loss scale still in it."""

    def __init__(
        self, trace: Trace, options: Options, training: bool, arithmetic: Arithmetic, device: torch.device
    ) -> None:
        self._trace = trace
        self._arithmetic = arithmetic
        self._device = device
        sources = [_Source("", place) for place in range(len(trace.state))]
        sources += [_Source(prefix, place) for prefix in (_GRADIENT, _UPDATED) for place in trace.trained]
        self.available = {each.prefix + trace.state_names[each.place]: each for each in sources}
        if training:
            self.available[_LOSS_SCALE] = _Source(_LOSS_SCALE, -1)
        self.wanted = {
            name: (self._find(anchor[0]), OutputPlan(options, training, *anchor[2:]))
            for name, anchor in options.anchored_tensors.items()
        }
        self.values: dict[str, Tensor] = {}
        self._gathering: dict[str, Outputs] = {}

    def begin_call(self) -> None:
        for name, (source, plan) in self.wanted.items():
            like = torch.empty(()) if source.prefix == _LOSS_SCALE else self._trace.state[source.place]
            self._gathering[name] = Outputs(plan, [like], self._arithmetic, self._device)

    def add_step(self, state: Sequence[Tensor], gradients: Sequence[Tensor], scale: Tensor, numbers: range) -> None:
        self._add_weights("", state, numbers)
        self._add_weights(_LOSS_SCALE, [scale], numbers)
        for name, (source, _) in self.wanted.items():
            if source.prefix == _GRADIENT:
                self._gathering[name].add([gradients[self._trace.trained.index(source.place)]], numbers)

    def add_update(self, state: Sequence[Tensor], numbers: range) -> None:
        self._add_weights(_UPDATED, state, numbers)

    def end_call(self) -> None:
        while self._gathering:
            name, gathered = self._gathering.popitem()
            (self.values[name],) = gathered.on_host()

    def _add_weights(self, prefix: str, state: Sequence[Tensor], numbers: range) -> None:
        for name, (source, _) in self.wanted.items():
            if source.prefix == prefix:
                weight, count = state[source.place], len(numbers)
                self._gathering[name].add([weight.expand(count, *weight.shape) if count > 1 else weight], numbers)

    def _find(self, name: str) -> _Source:
        if name not in self.available:
            nearest = difflib.get_close_matches(name, self.available, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise Error(f"anchorTensor names {name!r}, which is not among this model's getTensorNames().{hint}")
        return self.available[name]
