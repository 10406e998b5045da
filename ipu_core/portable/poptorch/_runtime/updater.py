"""Updating the weights, in a few flat buffers instead of a tensor at a time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ipu_core.formats import FLOAT16, FLOAT32, Emulation, Format
from ipu_core.numerics.layers import current_library
from ipu_core.processes.group import Group

from .._logging import logger
from .._optimizer_settings import OptimizerSettings
from .._scopes import weight_format
from ..options import Options
from ..poptorch_core import FloatingPointTrap
from .accumulators import FloatAccumulator, HalfAccumulator
from .arithmetic import Arithmetic
from .loss_scale import AutomaticLossScale
from .replicas import all_replicas, training_group
from .rules import Adam, Bucket, Rule

# Large enough to hide the cost of a call, and small enough to keep an update's passes in cache.
_BUCKET_ELEMENTS = 1 << 18
_FIRST_SITE = 1 << 32  # Beyond any node's.
_SCALARS = ("Step", "LossScaleFactor")


class Part(NamedTuple):
    bucket: Bucket
    accumulator: FloatAccumulator | HalfAccumulator
    settings: dict[str, Any]
    names: list[str]
    places: list[int]  # Of its parameters, among all the trained ones.
    narrow: dict[str, Format]  # The buffers that are not float32.
    sites: list[int]  # Of its buffers.


class Updater:
    """Owns the trained parameters. `weights` are views of its buckets, in the order they were given.

    An update is computed in float32, and each narrower buffer is rounded as it is stored.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        settings: OptimizerSettings,
        rule: Rule,
        options: Options,
        arithmetic: Arithmetic,
        automatic_scale: AutomaticLossScale | None,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.steps = 0
        self._rule = rule
        self._group = training_group(options)
        self._stages = Group()  # The processes that update the model's other weights, with this one.
        self._has_met_others = self._group.size == 1
        self._arithmetic = arithmetic
        self._automatic_scale = automatic_scale
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._sites = itertools.count(_FIRST_SITE)
        groups = settings.group_numbers(list(parameters.values()))
        self._parts = [
            self._new_part(names, settings.groups[group], format, options, device)
            for group, format, names in _pack(parameters, groups)
        ]
        weights = {name: view for part in self._parts for name, view in self._views(part.bucket.weights, part.names)}
        self.weights = [weights[name] for name in parameters]
        plain = [part for part in self._parts if isinstance(part.accumulator, FloatAccumulator)]
        sums = {name: view for part in plain for name, view in self._views(part.bucket.gradient, part.names)}
        self.sums = [sums.get(name) for name in parameters]  # Of the gradients, where adding is all that it takes.

    @property
    def loss_scale(self) -> float:
        return self.settings.groups[0]["loss_scaling"] * self._scale_factor

    def start_alike(self) -> None:
        """Once: take process 0's weights, and its seed, without which stochastic rounding would part them."""
        if self._has_met_others:
            return
        self._has_met_others = True
        self._arithmetic.seed = self._group.gather_json(self._arithmetic.seed)[0]
        weights = [part.bucket.weights for part in self._parts]
        before = [each.view(torch.int32).sum().item() for each in weights]
        self._group.broadcast_(weights)
        if before != [each.view(torch.int32).sum().item() for each in weights]:
            logger.warning(
                f"Process {self._group.rank} began with other weights than process 0, and was given those. On IPUs "
                "they would stay apart: seed all processes alike, or call hvd.broadcast_parameters()."
            )

    def clear_gradients(self) -> None:
        for part in self._parts:
            part.accumulator.clear()

    def accumulate(self, gradients: list[Tensor], positions: range) -> None:
        for part in self._parts:
            part.accumulator.add([gradients[place] for place in part.places], self.steps, positions)

    def update(self) -> None:
        self._arithmetic.begin_update(self.steps)
        self.steps += 1
        if self._arithmetic.history:
            self._arithmetic.history.end_step(self._group)
        for part in self._parts:
            part.accumulator.sum_replicas()
        tally = self._arithmetic.gradients
        counts = [torch.tensor([tally.large, tally.seen])] if self._automatic_scale else []
        self._group.sum_([*(part.bucket.gradient for part in self._parts), *counts])
        self._stages.sum_(counts)
        prepared = []
        for part in self._parts:
            part.bucket.pending_scale = 1.0
            part.accumulator.finish()
            part.bucket.divide_gradient(self._scale_factor)
            prepared.append(self._rule.prepare(part.bucket, part.settings))
        _clip(prepared, [part.bucket for part in self._parts], self.settings.groups[0]["max_grad_norm"], self._stages)
        for part, gradient in zip(self._parts, prepared):
            self._rule.apply(part.bucket, gradient, part.settings, self.steps)
            part.bucket.round("weights", part.bucket.weights)
            if self._arithmetic.traps and not part.bucket.weights.isfinite().all():
                raise FloatingPointTrap("a weight that is not finite after the update")
        if self._automatic_scale:
            large, seen = counts[0].tolist()
            self._automatic_scale.adjust(large, seen, self.loss_scale)

    def read_state(self, copy: bool = True) -> dict[str, Tensor]:
        """Without `copy`, the next update may change what this gives."""
        state = dict(zip(_SCALARS, map(torch.tensor, (self.steps, self._scale_factor))))
        for part in self._parts:
            for kind, flat in part.bucket.states.items():
                dtype = torch.float16 if part.narrow.get(kind) == FLOAT16 else torch.float32
                for name, view in self._views(flat, part.names):
                    state[f"{kind}___{name}"] = view.to("cpu", dtype, copy=copy)
        return state

    def write_state(self, state: dict[str, Tensor]) -> None:
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            if key not in _SCALARS:
                kind, _, name = key.partition("___")
                if self._shapes.get(name) != value.shape:
                    raise RuntimeError(f"The optimiser state {key} fits no trained parameter of this model.")
                saved[name][kind] = value
        self.steps = int(state["Step"])
        if self._automatic_scale:
            self._automatic_scale.factor = float(state["LossScaleFactor"])
        for part in self._parts:
            part.bucket.states.clear()
            for kind in {kind for name in part.names for kind in saved[name]}:
                for name, view in self._views(part.bucket.state(kind), part.names):
                    if kind in saved[name]:
                        view.copy_(saved[name][kind])

    @property
    def _scale_factor(self) -> float:
        return self._automatic_scale.factor if self._automatic_scale else 1.0

    def _new_part(
        self, names: list[str], settings: dict[str, Any], format: Format, options: Options, device: torch.device
    ) -> Part:
        formats = _buffer_formats(settings, format, self._arithmetic.emulation)
        sites = {name: next(self._sites) for name in formats}
        narrow = {name: each for name, each in formats.items() if each != FLOAT32}

        def round_if_narrow(name: str, buffer: Tensor) -> None:
            if name in narrow:
                self._arithmetic.store(buffer, sites[name], narrow[name])

        sizes = [self._shapes[name].numel() for name in names]
        weights = torch.zeros(sum(sizes), device=device)
        bucket = Bucket(weights, sizes, torch.zeros_like(weights), {}, round_if_narrow)
        if device.type == "cpu" and isinstance(self._rule, Adam) and not narrow.keys() & {"Accl1", "Accl2"}:
            bucket.kernels = current_library()
        self._rule.allocate(bucket, settings)
        accumulator: FloatAccumulator | HalfAccumulator
        if "accumulator" in narrow and options.Training.gradient_accumulation * all_replicas(options) > 1:
            site, held_in = sites["accumulator"], narrow["accumulator"]
            accumulator = HalfAccumulator(bucket.gradient, options, self._arithmetic, site, held_in)
        else:
            views = [view for _, view in self._views(bucket.gradient, names)]
            accumulator = FloatAccumulator(bucket, views, options)
        places = {name: place for place, name in enumerate(self._shapes)}
        return Part(
            bucket, accumulator, settings, names, [places[name] for name in names], narrow, list(sites.values())
        )

    def _views(self, flat: Tensor, names: list[str]) -> list[tuple[str, Tensor]]:
        pieces = flat.split([self._shapes[name].numel() for name in names])
        return [(name, piece.view(self._shapes[name])) for name, piece in zip(names, pieces)]


def _buffer_formats(settings: dict[str, Any], weights: Format, emulation: Emulation | None) -> dict[str, Format]:
    def held_in(setting: str, half: Format = FLOAT16) -> Format:
        return half if settings.get(f"{setting}accum_type") == torch.float16 else FLOAT32

    accumulators, momentum = (emulation.accumulators, emulation.momentum) if emulation else (FLOAT16, FLOAT16)
    combined = settings.get("use_combined_accum")
    return {
        "weights": weights,
        "accumulator": FLOAT32 if combined else held_in("", accumulators),
        "Accl": weights if combined else held_in("velocity_", momentum),
        "decayed Accl": weights if combined else FLOAT32,
        "Accl1": held_in("first_order_momentum_", momentum),
        "Accl2": held_in("second_order_momentum_"),
        "Accl3": held_in("second_order_momentum_"),
    }


def _clip(gradients: list[Tensor], buckets: list[Bucket], limit: float, stages: Group) -> None:
    if limit == math.inf:
        return
    norm = torch.zeros(())
    if gradients:
        norms = torch.stack(torch._foreach_norm(gradients))
        norm = (norms * norms.new_tensor([bucket.pending_scale for bucket in buckets])).norm()
    if stages.size > 1:
        norm = stages.gather(norm).norm()
    factor = limit / norm.clamp(min=limit)
    for gradient, bucket in zip(gradients, buckets):
        if bucket.kernels:
            bucket.pending_scale *= factor.item()
        else:
            gradient.mul_(factor)


def _pack(parameters: dict[str, Tensor], groups: list[int]) -> Iterator[tuple[int, Format, list[str]]]:
    members: dict[tuple[int, Format], list[str]] = defaultdict(list)
    for (name, parameter), group in zip(parameters.items(), groups):
        members[group, weight_format(parameter)].append(name)
    for (group, format), names in members.items():
        packed: list[str] = []
        elements = 0
        for name in names:
            if packed and elements + parameters[name].numel() > _BUCKET_ELEMENTS:
                yield group, format, packed
                packed, elements = [], 0
            packed.append(name)
            elements += parameters[name].numel()
        yield group, format, packed
