"""The device's float16 arithmetic: its rounding mode, its random bits, and counts of what rounding did."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch._C import _functorch

from ipu_core.numerics import Keys, Tally, fold, round_half_

from ..options import Options
from ..poptorch_core import FloatingPointTrap
from .replicas import own_replicas

_UPDATE = -1  # In place of a micro batch's number.
_OVERFLOW = 65520.0  # The least magnitude that IEEE rounds to infinity.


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
        self.seed = seed
        self._replicas = own_replicas(options)
        self._keys: Keys | None = None
        self._fused_input: Tensor | None = None

    def reset_tallies(self) -> None:
        for tally in (self._activations, self.gradients, self._stored):
            tally.reset()

    def shares(self) -> dict[str, float]:
        """Of the values rounded since the tallies were reset."""
        return {
            "activations_saturated": self._activations.saturated / max(1, self._activations.seen),
            "gradients_saturated": self.gradients.saturated / max(1, self.gradients.seen),
            "gradients_flushed": self.gradients.flushed / max(1, self.gradients.seen),
            "state_saturated": self._stored.saturated / max(1, self._stored.seen),
        }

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

    def round(self, value: Tensor, site: int, is_gradient: bool, nearest: bool, name: str) -> Tensor:
        """Round the new result of the operation `name`, in place."""
        if self.traps and (value.nan_to_num(0, 0, 0).abs() >= _OVERFLOW).any():
            raise FloatingPointTrap(f"a float16 overflow in {name}")
        keys, stored = None if nearest else self._keys, value
        if self._fused_input is not None:
            if keys and not _functorch.is_batchedtensor(value):
                # Alike for all the micro batches, such as a cast weight, but each rounds it its own way.
                value = value * self._fused_input.new_ones((), dtype=torch.float32)
            if _functorch.is_batchedtensor(value):
                stored = _functorch.get_unwrapped(value)
                dimension = _functorch.maybe_get_bdim(value)
                stored = stored.movedim(dimension, 0) if dimension else stored
        round_half_(stored, keys, site, self._tally(is_gradient))
        return value

    def multiply(self, product: Callable[..., Tensor], site: int, is_gradient: bool, *operands: Any) -> Tensor:
        """Run one of the products with half partials."""
        tally = self._tally(is_gradient)
        before = tally.saturated if self.traps else 0
        result = product(*operands, self._keys, site, tally)
        if self.traps and tally.saturated > before:
            raise FloatingPointTrap("overflow in half partials")
        return result

    def store(self, buffer: Tensor, site: int) -> None:
        """Round a half accumulator, weight or optimiser state, in place."""
        round_half_(buffer, self._keys, site, self._stored)
        if self.traps and self._stored.saturated:
            raise FloatingPointTrap("overflow in accumulating gradients or updating weights")

    def _tally(self, is_gradient: bool) -> Tally:
        return self.gradients if is_gradient else self._activations
