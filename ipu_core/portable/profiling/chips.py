"""The chips, and every constant of the estimates. docs/planner.md says where each comes from."""

from __future__ import annotations

from typing import NamedTuple

MIB = 1 << 20


class Chip(NamedTuple):
    name: str
    half_tflops: float
    float_tflops: float
    capacity: int = 1472 * 624 * 1024  # Tiles, and bytes on each.


CHIPS = {chip.name: chip for chip in (Chip("GC200", 250, 62.5), Chip("Bow", 350, 87), Chip("C600", 280, 70))}

# PopTorch's defaults.
MEMORY_PROPORTION = 0.6
LEAST_SHARDED_ELEMENTS = 8192
LEAST_OFF_CHIP_ELEMENTS = 2

# Chosen, so that Graphcore's published configurations fit and those tuned to the limit come out high.
CODE_BYTES = 100 * MIB
SCRATCH_PER_OPERAND_BYTE = 10
TIGHT_ABOVE = 0.75

# Assumed.
FLOPS_PER_ELEMENT = 16  # What an operation costs that cannot use the matrix unit.
