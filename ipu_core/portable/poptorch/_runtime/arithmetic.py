"""The device's arithmetic below float32: its rounding mode, its random bits, and counts of what rounding did."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch._C import _functorch

from ipu_core.formats import FLOAT16, Format
from ipu_core.numerics import Keys, Tally, fold, round_, round_scaled
from ipu_core.numerics.rows import Rounding
from ipu_core.processes.group import Group

from ..options import Options
from ..poptorch_core import FloatingPointTrap
from .replicas import own_replicas
from .scale_history import ScaleHistory

_UPDATE = -1  # In place of a micro batch's number.


class Arithmetic:
    """Random bits are a hash of (seed, count, micro batch, replica, loop iterations, site, element).

    `count` is that of updates, or of inference calls, and is the whole state. A site is a node of the graph,
    or a buffer of the update.
    """

    def __init__(self, options: Options, seed: int) -> None:
        self.stochastic: bool = options.Precision.stochastic_rounding
        self.traps: bool = options.Precision.floating_point_exceptions
        self.gradients = Tally()
        self._activations = Tally()
        self._stored = Tally()
        self._operands = Tally()
        self._blocks = Tally()  # Apart, since most block formats clip a block's largest value by design.
        self.uncounted: dict[int, int] = {}  # For a stored buffer's site, how many of its elements are padding.
        self.emulation = options.Precision._emulation
        self.history = ScaleHistory(self.emulation.history) if self.emulation and self.emulation.history else None
        self.seed = seed
        self._replicas = own_replicas(options)
        self._keys: Keys | None = None
        self._fused_input: Tensor | None = None

    def reset_tallies(self) -> None:
        for tally in self._tallies():
            tally.reset()
        if self.history:
            self.history.begin_step()

    def sum_tallies(self, group: Group) -> None:
        """Over the processes that each ran a part of the graph."""
        counts = torch.tensor([(tally.seen, tally.saturated, tally.flushed) for tally in self._tallies()])
        for tally, row in zip(self._tallies(), group.gather(counts).sum(0).tolist()):
            tally.seen, tally.saturated, tally.flushed = row

    def shares(self) -> dict[str, float]:
        """Of the values rounded since the tallies were reset."""
        shares = {
            "activations_saturated": self._activations.saturated / max(1, self._activations.seen),
            "gradients_saturated": self.gradients.saturated / max(1, self.gradients.seen),
            "gradients_flushed": self.gradients.flushed / max(1, self.gradients.seen),
            "state_saturated": self._stored.saturated / max(1, self._stored.seen),
        }
        for name, tally in (("operands", self._operands), ("blocks", self._blocks)):
            if tally.seen:
                shares[f"{name}_saturated"] = tally.saturated / tally.seen
                shares[f"{name}_flushed"] = tally.flushed / tally.seen
        return shares

    def begin_micro_batches(self, count: int, positions: Iterable[int]) -> None:
        """`positions` count this process's micro batches since the weights changed, the replica varying fastest."""
        if self.stochastic:
            key = fold(self.seed, count)
            places = (divmod(each, len(self._replicas)) for each in positions)
            self._keys = Keys([fold(key, before, self._replicas[replica]) for before, replica in places])

    def begin_update(self, count: int) -> None:
        """Replicas round their updates alike, so that their weights stay equal."""
        if self.stochastic:
            self._keys = Keys([fold(self.seed, count, _UPDATE, 0)])

    @contextlib.contextmanager
    def fusing(self, batched_input: Tensor) -> Iterator[None]:
        """Inside vmap, with a key for each of the micro batches."""
        self._fused_input = batched_input
        try:
            yield
        finally:
            self._fused_input = None

    def iterations(self, site: int, count: int) -> Iterator[int]:
        """Give each iteration of an inner loop bits of its own."""
        outer = self._keys
        for iteration in range(count):
            self._keys = outer and Keys([fold(key, site, iteration) for key in outer.values])
            yield iteration
        self._keys = outer

    def round(
        self, value: Tensor, site: int, is_gradient: bool, nearest: bool, name: str, format: Format = FLOAT16
    ) -> Tensor:
        """Round the new result of the operation `name`, in place."""
        if self.traps and (value.nan_to_num(0, 0, 0).abs() >= _overflow(format)).any():
            raise FloatingPointTrap(f"a {format.name} overflow in {name}")
        keys = None if nearest else self._keys
        value, stored = self._unwrapped(value, keys)
        round_(stored, format, keys, site, self._tally(is_gradient))
        return value

    def rounding(self, site: int, is_gradient: bool, nearest: bool, format: Format) -> Rounding:
        """What `round` does, for a row program to do instead. That takes one micro batch, and has no traps."""
        return Rounding(format, site, self._tally(is_gradient), None if nearest else lambda: self._keys)

    def round_operand(self, site: int, role: str, format: Format, value: Tensor, axis: int) -> Tensor:
        """A rounded copy of a product's operand. Each micro batch has scales of its own."""
        assert self.emulation
        keys = self._keys if role in self.emulation.stochastic else None
        value, stored = self._unwrapped(value, keys)
        scaling = self.scaling_of(format)
        amax = self.history.amax(site, stored) if self.history and scaling != "none" else None
        tally, slices = self._operand_tally(format), 1 if stored is value else len(stored)
        result = round_scaled(stored, format, axis, scaling, keys, site, tally, slices, amax)
        if self.traps and self._operands.saturated:
            raise FloatingPointTrap(f"a {format.name} overflow in the {role} of a matmul or convolution")
        return result if stored is value else _functorch._add_batch_dim(result, 0, _functorch.maybe_get_level(value))

    def scaling_of(self, format: Format) -> str:
        return self.emulation.scaling if self.emulation and format.takes_tensor_scale else "none"

    def multiply(self, product: Callable[..., Tensor], site: int, is_gradient: bool, *operands: Any) -> Tensor:
        """Run one of the products with half partials."""
        tally = self._tally(is_gradient)
        before = tally.saturated if self.traps else 0
        result = product(*operands, self._keys, site, tally)
        if self.traps and tally.saturated > before:
            raise FloatingPointTrap("overflow in half partials")
        return result

    def store(self, buffer: Tensor, site: int, format: Format) -> None:
        """Round an accumulator, weight or optimiser state, in place."""
        round_(buffer, format, self._keys, site, self._stored)
        if site in self.uncounted:
            self._stored.seen -= self.uncounted[site]
        if self.traps and self._stored.saturated:
            raise FloatingPointTrap("overflow in accumulating gradients or updating weights")

    def _tallies(self) -> tuple[Tally, ...]:
        return self._activations, self.gradients, self._stored, self._operands, self._blocks

    def _tally(self, is_gradient: bool) -> Tally:
        return self.gradients if is_gradient else self._activations

    def _operand_tally(self, format: Format) -> Tally:
        return self._blocks if format.block else self._operands

    def _unwrapped(self, value: Tensor, keys: Keys | None) -> tuple[Tensor, Tensor]:
        """The value, and its memory. Inside vmap, that has a first dimension for the micro batches."""
        if self._fused_input is None:
            return value, value
        if keys and not _functorch.is_batchedtensor(value):
            # Alike for all the micro batches, such as a cast weight, but each rounds it its own way.
            value = value * self._fused_input.new_ones((), dtype=torch.float32)
        if not _functorch.is_batchedtensor(value):
            return value, value
        stored, dimension = _functorch.get_unwrapped(value), _functorch.maybe_get_bdim(value)
        return value, stored.movedim(dimension, 0) if dimension else stored


def _overflow(format: Format) -> float:
    """The least magnitude that IEEE rounds to infinity: 65520 in float16."""
    return format.largest + 2.0 ** (math.floor(math.log2(format.largest)) - format.mantissa_bits - 1)
