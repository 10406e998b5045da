"""Products whose running sums are kept in float16, as with an IPU's half partials.

This is a statistical model. The chip's planner chooses its own groups and its own split over tiles, so the
size of the error is comparable with the hardware's, but the bits are not the same.

- A **pass** sums up to 16 products in float32, in order. It adds that to the partial, which is then rounded.
- A **chain** is 32 consecutive passes (the last may be shorter), and stands for one tile's share of the sum.
  Its partial starts at zero.
- The chains' partials are added in float32, in order, and that total is rounded once.

A matmul's passes are consecutive blocks of its contracted dimension; `convolution.py` gives a convolution's.
Pass number `n` rounds as `round_half_(partial, Keys([fold(key, site)]), n)` would, and the total as
`round_half_(total, Keys([key]), site)` would. A result of zero is always positive.

A tally counts each output once: as saturated if any of its roundings saturated, and as flushed if any of them
flushed and it ended as zero.

Operands must be finite and on the half grid. That is not checked, since it would cost a pass over them.
"""

from __future__ import annotations

from typing import Iterable

import torch

from ipu_core.numerics import torch_partials
from ipu_core.numerics.keys import Keys
from ipu_core.numerics.native import kernels
from ipu_core.numerics.plans import plan_matmul
from ipu_core.numerics.product import Product
from ipu_core.numerics.rounding import raise_no_data
from ipu_core.numerics.tally import Tally

_THREADED_MULTIPLICATIONS = 1 << 19  # below this, waking the threads costs more than they save


def matmul_half_partials(
    a: torch.Tensor, b: torch.Tensor, keys: Keys | None = None, site: int = 0, tally: Tally | None = None
) -> torch.Tensor:
    """Return `a @ b` with half partials, for two matrices or two equally long batches of them."""
    check_operands(a, b, keys)
    product, shape = plan_matmul(a.shape, a.stride(), b.shape, b.stride())
    return multiply([product], a, b, a.new_empty(size=shape), keys, site, tally)


def check_operands(left: torch.Tensor, right: torch.Tensor, keys: Keys | None) -> None:
    if left.dtype is not torch.float32 or right.dtype is not torch.float32:
        raise TypeError(f"Half partials take half values held in float32, not {left.dtype} and {right.dtype}.")
    if left.device != right.device:
        raise ValueError(f"The operands are on different devices: {left.device} and {right.device}.")
    if left.is_neg() or right.is_neg():
        raise ValueError("The kernels read memory directly. Call resolve_neg() on a lazily negated operand.")
    if keys is not None and keys.count != 1:
        raise ValueError(f"Half partials take one key, not {keys.count}.")


def multiply(
    products: Iterable[Product],
    left: torch.Tensor,
    right: torch.Tensor,
    output: torch.Tensor,
    keys: Keys | None,
    site: int,
    tally: Tally | None,
) -> torch.Tensor:
    """Fill `output` from products that cover it between them."""
    library = kernels() if output.is_cpu else None
    for product in products:
        first, second = (right, left) if product.swapped else (left, right)
        if library is None:
            torch_partials.multiply(product, first, second, output, keys, site, tally)
            continue
        library.ipu_half_partials(
            _address(first),
            _address(second),
            _address(output),
            product.address,
            keys and keys.address,
            site,
            False,
            tally and tally.address,
            1 if product.multiplications < _THREADED_MULTIPLICATIONS else torch.get_num_threads(),
        )
    return output


def _address(x: torch.Tensor) -> int:
    address = x.data_ptr()
    if not address and x.numel():
        raise_no_data(x)
    return address
