"""Accumulating gradients and updating the weights, in a few flat buffers instead of a tensor at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Iterator

import torch
from torch import Tensor

from .._optimizer_settings import OptimizerSettings
from ..enums import ReductionType
from ..options import Options
from .rules import Bucket, Rule

# Large enough to hide the cost of a call, and small enough to keep an update's passes in cache.
_BUCKET_ELEMENTS = 1 << 18


class Updater:
    """Owns the trained parameters. `weights` are views of its buckets, in the order they were given."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        groups: list[int],
        settings: OptimizerSettings,
        rule: Rule,
        options: Options,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.steps = 0
        self._rule = rule
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        mean = options.Training.accumulation_and_replication_reduction_type is ReductionType.Mean
        self._divisor = options.Training.gradient_accumulation * options.replication_factor if mean else 1
        self._buckets: list[tuple[Bucket, int, list[str]]] = []
        weights: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        for group, names in _pack(parameters, groups):
            sizes = [parameters[name].numel() for name in names]
            flat = torch.zeros(sum(sizes), device=device)
            bucket = Bucket(flat, sizes, torch.zeros_like(flat), {})
            self._buckets.append((bucket, group, names))
            weights.update(self._views(bucket.weights, names))
            gradients.update(self._views(bucket.gradient, names))
        self.weights = [weights[name] for name in parameters]
        self._gradients = [gradients[name] for name in parameters]

    @property
    def loss_scale(self) -> float:
        return self.settings.groups[0]["loss_scaling"]

    def begin(self) -> None:
        for bucket, _, _ in self._buckets:
            bucket.gradient.zero_()

    def accumulate(self, gradients: list[Tensor], fused: bool) -> None:
        """Add one micro batch's gradients, or those of several along a new first dimension."""
        torch._foreach_add_(self._gradients, [each.sum(0) for each in gradients] if fused else gradients)

    def update(self) -> None:
        self.steps += 1
        prepared = []
        for bucket, group, _ in self._buckets:
            if self._divisor != 1:
                bucket.gradient.div_(self._divisor)
            prepared.append(self._rule.prepare(bucket, self.settings.groups[group]))
        limit = self.settings.groups[0]["max_grad_norm"]
        if limit != math.inf:
            norm = torch.stack(torch._foreach_norm(prepared)).norm()
            factor = limit / norm.clamp(min=limit)
            for each in prepared:
                each.mul_(factor)
        for (bucket, group, _), gradient in zip(self._buckets, prepared):
            self._rule.apply(bucket, gradient, self.settings.groups[group], self.steps)

    def read_state(self) -> dict[str, Tensor]:
        state = {"Step": torch.tensor(self.steps)}
        for bucket, _, names in self._buckets:
            for kind, flat in bucket.states.items():
                views = self._views(flat, names)
                state.update({f"{kind}___{name}": view.to("cpu", copy=True) for name, view in views.items()})
        return state

    def write_state(self, state: dict[str, Tensor]) -> None:
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            if key != "Step":
                kind, _, name = key.partition("___")
                if self._shapes.get(name) != value.shape:
                    raise RuntimeError(f"The optimiser state {key} fits no trained parameter of this model.")
                saved[name][kind] = value
        self.steps = int(state["Step"])
        for bucket, _, names in self._buckets:
            bucket.states.clear()
            for name in names:
                for kind, value in saved[name].items():
                    self._views(bucket.state(kind), names)[name].copy_(value)

    def _views(self, flat: Tensor, names: list[str]) -> dict[str, Tensor]:
        pieces = flat.split([self._shapes[name].numel() for name in names])
        return {name: piece.view(self._shapes[name]) for name, piece in zip(names, pieces)}


def _pack(parameters: dict[str, Tensor], groups: list[int]) -> Iterator[tuple[int, list[str]]]:
    members: dict[int, list[str]] = defaultdict(list)
    for name, group in zip(parameters, groups):
        members[group].append(name)
    for group, names in members.items():
        packed: list[str] = []
        elements = 0
        for name in names:
            if packed and elements + parameters[name].numel() > _BUCKET_ELEMENTS:
                yield group, packed
                packed, elements = [], 0
            packed.append(name)
            elements += parameters[name].numel()
        yield group, packed
