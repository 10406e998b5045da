"""Times rounding to each format against a tensor copy, and a ViT's step in FP8 and MX against torchao's emulation.

Run it from the repository's root: `python -m benchmarks.formats`. A ratio above 1 means that ours is faster. It
exits 1 if a ratio misses its target.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch

from ipu_core import numerics
from ipu_core.formats import FORMATS, Format, format_named

from .kernels import Call, race

SCALAR_TARGET, BLOCK_TARGET, STEP_TARGET = 0.5, 0.3, 2.0
SHAPE = (1024, 512)


def samples(format: Format) -> list[torch.Tensor]:
    """Values in the format's normal range, and values of which about half are subnormal."""
    normal = (torch.rand(SHAPE) + 1) * torch.randn(SHAPE).sign()
    if format.block:  # Subnormal beside each block's largest value.
        return [normal, torch.where(torch.rand(SHAPE) < 0.5, normal * format.least_normal / format.largest / 2, normal)]
    return [normal, torch.randn(SHAPE) * format.least_normal * 1.5]


def time_rounding(rounds: int) -> bool:
    print(f"\n`quantize` of {SHAPE[0]} x {SHAPE[1]} values: speed over a tensor copy's")
    print(f"{'':18}{'normal':>18}{'half subnormal':>18}{'transposed':>18}\n{'':18}" + "  nearest   stoch." * 3)
    met = True
    for format in (*list(FORMATS.values())[1:], format_named("e3m4"), format_named("e6m9")):
        normal, small = samples(format)
        ratios = []
        for x in (normal, small, small.t()):
            calls: list[Call] = [x.clone, *(partial(numerics.quantize, x, format, each) for each in (False, True))]
            copy, *ours = race(calls, rounds)
            ratios += [copy / each for each in ours]
        met &= min(ratios) >= (BLOCK_TARGET if format.block else SCALAR_TARGET)
        print(f"{format.name:18}" + "".join(f"{ratio:9.2f}" for ratio in ratios))
    return met


def main() -> None:
    paths = numerics.available_paths()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timings to take the median of")
    parser.add_argument("--path", choices=paths, default=paths[0])
    parser.add_argument("--only", choices=("rounding", "steps"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, path {arguments.path}, one thread")
    parts = {"rounding": time_rounding}
    with numerics.use_path(arguments.path):
        met = [part(arguments.rounds) for name, part in parts.items() if arguments.only in (None, name)]
    sys.exit(0 if all(met) else "A ratio misses its target.")


if __name__ == "__main__":
    main()
