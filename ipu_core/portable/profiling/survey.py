"""One micro batch's forward and backward pass, as a list of operations and the memory that they touch."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from ..strict import Breach


class Operation(NamedTuple):
    function: Any
    arguments: tuple[Any, Any]  # Positional and named, with stand-ins for tensors.
    segment: int  # A backward operation has that of the forward one which it answers.
    backward: bool
    reads: tuple[int, ...]  # Places in `Survey.sizes`. A view shares the place of what it views.
    makes: tuple[int, ...]
    flops: int  # 0 for a view.
    half: bool
    operand_bytes: int  # Of a matmul or convolution, with its result. Otherwise 0.


class Segment(NamedTuple):
    """A part begins wherever a stage might. A segment begins there, and wherever a checkpoint might be."""

    part: int
    label: str  # What began it: "part", "checkpoint", or the label of a module that has just ended.


class Weight(NamedTuple):
    """A parameter or a buffer."""

    name: str
    identity: int  # The `id` of the module's tensor.
    elements: int
    element_bytes: float
    is_parameter: bool
    trained: bool
    parts: tuple[int, ...]  # Those that use it, in order.


@dataclasses.dataclass
class Survey:
    operations: list[Operation]
    sizes: list[int]  # Bytes of each input and activation. Weights and their gradients have 0, and are counted apart.
    segments: list[Segment]
    weights: list[Weight]
    entries: dict[int, int]  # How often each part's module was called.
    blocks: list[tuple[str, int | None]]  # The id and IPU of each block that the model itself began.
    breaches: list[Breach]  # What the SDK would refuse in the forward pass.
    warnings: list[str]  # Of Python values that compiling freezes.
