"""Running several micro batches at once.

`torch.vmap` keeps each micro batch's own loss and gradients, so the mathematics is unchanged. How many are
fused follows from the graph and the options alone, never from the memory that happens to be free.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor, fx
from torch._C import _functorch

from ipu_core.numerics import rows

from .._logging import logger
from .fusable import FUSABLE
from .graphs import aten, is_random, is_view, operations, results, shape_of
from .layout import depends_on_strides
from .trace import Trace

# Beyond results of about this size, an operation's cost is no longer its call's, and caches overflow.
_MEAN_RESULT_ELEMENTS = 1 << 18
# Beyond so many results of convolutions, our own layers gain more than vmap, under which they cannot run.
_CONVOLVED_ELEMENTS = 1 << 18
# The same for row programs, as the matmuls' multiplications over the number of operations.
_MEAN_MULTIPLICATIONS = 1 << 21
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def is_fusable(trace: Trace) -> bool:
    if trace.changed_state or trace.changed_inputs or not trace.inputs or depends_on_strides(trace.graph):
        return False
    if trace.calls:  # Loops and C++ ops take one micro batch.
        return False
    unlisted = sorted(overloads_in(trace.graph) - FUSABLE)
    if unlisted:
        logger.info(f"Micro batches will run one at a time, because of {', '.join(unlisted)}.")
    return not unlisted


def overloads_in(graph: fx.Graph) -> set[str]:
    return {str(node.target) for node in operations(graph) if node.target is not operator.getitem}


def best_count(trace: Trace, independent: int, device: torch.device) -> int:
    """How many of `independent` micro batches, which see the same weights, to run at once."""
    computed = [node for node in operations(trace.graph) if not is_view(node)]
    convolved = sum(shape_of(node).numel() for node in computed if node.target is aten.convolution.default)
    if device.type == "cpu" and convolved > _CONVOLVED_ELEMENTS:
        return 1
    if device.type == "cpu" and _suits_row_programs(computed):
        return 1
    elements = sum(value.numel() for node in computed for value in results(node))
    limit = max(1, _MEAN_RESULT_ELEMENTS * len(computed) // max(1, elements))
    return max(count for count in range(1, min(limit, independent) + 1) if independent % count == 0)


def _suits_row_programs(computed: list[fx.Node]) -> bool:
    """Fused micro batches draw in another order, and the choice of matmul must not change a seed's dropout."""
    matmuls = [node for node in computed if node.target in _MATMULS]
    multiplications = sum(shape_of(node).numel() * shape_of(node.args[-1])[-2] for node in matmuls)
    is_heavy = multiplications > _MEAN_MULTIPLICATIONS * len(computed)
    return is_heavy and not any(map(is_random, computed)) and rows.current_matmul() == rows.OWN


def run_fused(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    return torch.vmap(function, randomness="different")(*inputs)


@contextlib.contextmanager
def without_fallback_warnings() -> Iterator[None]:
    """vmap loops over an operator that has no batching rule, and would say so on stderr at every step."""
    _functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


def can_run(fused_step: Callable[[], object]) -> bool:
    """Try a fused step, since vmap refuses some operators. What it warns of on made-up inputs is of no interest."""
    with without_fallback_warnings(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            fused_step()
        except (RuntimeError, ValueError, IndexError) as error:
            logger.info(f"Micro batches will run one at a time: {error}")
            return False
    return True
