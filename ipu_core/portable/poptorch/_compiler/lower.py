"""From a trace to a function that runs one micro batch on a torch device."""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

import torch
from torch import Tensor, fx

from .._runtime.arithmetic import Arithmetic
from ..options import Options
from .custom_ops import lower_custom_ops
from .graphs import copy_of
from .half import add_rounding
from .loops import outline_loops
from .operands import round_operands
from .partials import half_partials_kinds
from .trace import Trace
from .traps import add_traps
from .tune import tune


def lower(
    trace: Trace,
    options: Options,
    arithmetic: Arithmetic,
    device: torch.device,
    vmapped: bool,
    sums: Sequence[Tensor | None],
) -> Callable[..., list[Tensor]]:
    """The function may add a gradient to its entry of `sums`, and give None for it."""
    graph = with_rounding(trace, options, arithmetic)
    outline_loops(graph, arithmetic, lambda body: tune(body, device, vmapped))
    return tune(graph, device, vmapped, sums)


def with_rounding(trace: Trace, options: Options, arithmetic: Arithmetic) -> fx.Graph:
    """A copy of the trace's graph that has all of the device's arithmetic, and is yet to be tuned."""
    graph = copy_of(trace.graph)
    trace = dataclasses.replace(trace, graph=graph)
    add_rounding(graph, arithmetic, trace.gradient_nodes(), half_partials_kinds(options))
    round_operands(trace, arithmetic)
    lower_custom_ops(graph)
    if arithmetic.traps:
        add_traps(graph)
    return graph
