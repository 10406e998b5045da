"""Half partials in torch operations, for any device, with the same bits as `ops/partials_kernel.h`."""

from __future__ import annotations

import numpy as np
import torch

from ipu_core.formats import FLOAT16
from ipu_core.numerics.keys import Keys, fold
from ipu_core.numerics.product import CHAIN_PASSES, LEFT, LOGICAL, OUTPUT, PASS_TERMS, RIGHT, Product
from ipu_core.numerics.tally import Tally
from ipu_core.numerics.torch_rounding import Rounded, random_bits, round_to

_PARTIALS_AT_ONCE = 1 << 20  # chains run side by side, up to this many partials


def multiply(
    product: Product,
    left: torch.Tensor,
    right: torch.Tensor,
    output: torch.Tensor,
    keys: Keys | None,
    site: int,
    tally: Tally | None,
) -> None:
    run = _Run(product, left, right, None if keys is None else fold(keys.values[0], site))
    total = output.new_zeros(run.logical.shape)
    terms = _terms_by_chain(product)
    chains_at_once = max(1, _PARTIALS_AT_ONCE // max(1, total.numel()))
    for first in range(0, len(terms), chains_at_once):
        for partial in run.chains(first, terms[first : first + chains_at_once]):
            total += partial
    result = run.round(total[None], None if run.seed is None else [run.seed])
    _memory(output)[run.offsets(OUTPUT)] = result.values[0]
    if tally is not None:
        tally.add_masks(run.saturated, run.flushed & (result.values[0] == 0), result.large, result.nan)


class _Run:
    """One product's operands, and what has befallen each of its outputs so far."""

    def __init__(self, product: Product, left: torch.Tensor, right: torch.Tensor, seed: int | None) -> None:
        self.left, self.right, self.seed = _memory(left), _memory(right), seed
        self.batches, self.rows, self.columns, self.terms = (
            torch.from_numpy(table).to(left.device)
            for table in (product.batches, product.rows, product.columns, product.terms)
        )
        self.logical = self.offsets(LOGICAL)
        self.saturated = torch.zeros_like(self.logical, dtype=torch.bool)
        self.flushed = torch.zeros_like(self.saturated)

    def offsets(self, field: int) -> torch.Tensor:
        return self.batches[:, field, None, None] + self.rows[:, field, None] + self.columns[:, field]

    def chains(self, first_chain: int, terms: np.ndarray) -> torch.Tensor:
        """Return the final partials of some consecutive chains, as [chain, batch, row, column]."""
        left_offsets = self.batches[:, LEFT, None, None] + self.rows[:, LEFT, None]
        right_offsets = self.batches[:, RIGHT, None, None] + self.columns[:, RIGHT]
        device_terms = torch.from_numpy(terms).to(self.left.device)[..., None, None, None]
        partials = self.left.new_zeros(len(terms), *self.logical.shape)
        for step in range(CHAIN_PASSES):
            width = int((terms[:, step] >= 0).sum(axis=1).max())
            if not width:
                continue
            term = device_terms[:, step, :width]
            lefts = torch.where(term >= 0, self.left[self.terms[term, LEFT] + left_offsets], 0.0)
            rights = torch.where(term >= 0, self.right[self.terms[term, RIGHT] + right_offsets], 0.0)
            sums = torch.zeros_like(partials)
            for index in range(width):  # a matmul would choose its own order
                sums.addcmul_(lefts[:, index], rights[:, index])
            numbers = [(first_chain + chain) * CHAIN_PASSES + step for chain in range(len(terms))]
            seeds = None if self.seed is None else [fold(self.seed, number) for number in numbers]
            partials = self.round(partials + sums, seeds).values
        return partials

    def round(self, partials: torch.Tensor, seeds: list[int] | None) -> Rounded:
        rounded = round_to(partials, FLOAT16, None if seeds is None else random_bits(self.logical, seeds))
        self.saturated |= rounded.saturated.any(dim=0)
        self.flushed |= rounded.flushed.any(dim=0)
        return rounded


def _terms_by_chain(product: Product) -> np.ndarray:
    """Lay the terms' indices out as [chain, pass, term], with -1 in the gaps."""
    numbers, first_terms, term_counts = product.passes.T
    chain_count = numbers.max(initial=-1) // CHAIN_PASSES + 1
    terms = np.full((chain_count * CHAIN_PASSES, PASS_TERMS), -1, dtype=np.int64)
    within = np.arange(PASS_TERMS)
    terms[numbers] = np.where(within < term_counts[:, None], first_terms[:, None] + within, -1)
    return terms.reshape(chain_count, CHAIN_PASSES, PASS_TERMS)


def _memory(x: torch.Tensor) -> torch.Tensor:
    """View the memory that a tensor spans as one dimension, which offsets can index."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.detach().as_strided((span,), (1,))
