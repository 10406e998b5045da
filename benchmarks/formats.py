"""Times rounding to each format against a tensor copy, and a ViT's step in FP8 and MX against torchao's emulation.

Run it from the repository's root: `python -m benchmarks.formats`. A ratio above 1 means that ours is faster. It
exits 1 if a ratio misses its target.
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from functools import partial
from typing import Callable

import torch
from torch import nn
from torch.nn import functional as F

from ipu_core import numerics
from ipu_core.formats import FORMATS, Format, format_named

from .contenders import float_batches, new_model, our_step, pixel_batches
from .kernels import Call, race
from .workloads import DECAY, RATE, Workload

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


def with_torchao(model: nn.Module, precision: str) -> nn.Module:
    """Only its Linear layers are rounded, and all else stays in float32. Ours also rounds every other operation."""
    if precision == "mxfp8":
        from torchao.prototype.moe_training import mxfp8_linear as mx

        kernels = mx.KernelPreference.EMULATED, mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
        settings = (*[torch.float8_e4m3fn] * 3, 32, *kernels, mx.ScaleCalculationMode.FLOOR, False)
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and not layer.out_features % 32:  # It has no short blocks.
                layer.forward = lambda x, layer=layer: mx.mx_mm.apply(x, layer.weight, *settings) + layer.bias
        return model
    from torchao import float8

    suffix = "fnuz" if precision == "fp8" else ""
    forward = float8.CastConfig(target_dtype=getattr(torch, f"float8_e4m3{suffix or 'fn'}"))
    backward = float8.CastConfig(target_dtype=getattr(torch, f"float8_e5m2{suffix}"))
    casts = dict(cast_config_input=forward, cast_config_weight=forward, cast_config_grad_output=backward)
    config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=precision == "fp8", **casts)
    return float8.convert_to_float8_training(model, config=config)


def torchao_step(workload: Workload, precision: str) -> Callable[[], float]:
    model, (images, labels) = with_torchao(new_model(workload), precision), float_batches(workload)[0]
    optimizer, count = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=DECAY), workload.accumulation

    def step() -> float:
        optimizer.zero_grad()
        total = 0.0
        for x, y in zip(images.chunk(count), labels.chunk(count)):
            loss = F.cross_entropy(model(x), y) / count
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    return step


def time_steps(rounds: int) -> bool:
    print("\nA step of `model=vit`: ours and torchao's in ms, and our speed over torchao's")
    met = True
    for precision, accumulation in itertools.product(("fp8", "fp8_ocp", "mxfp8"), (1, 4)):
        workload = Workload("vit", "ViT", {}, 1, 28, 32, accumulation)  # torchao's MX needs rows in multiples of 32.
        ours = partial(our_step(workload, (f"precision={precision}",)), *pixel_batches(workload)[0])
        theirs = torchao_step(workload, precision)
        losses = ours(), theirs()
        if not math.isclose(*losses, rel_tol=0.02):
            sys.exit(f"The first losses in {precision} disagree: {losses}.")
        our_time, their_time = race([ours, theirs], rounds)
        met &= their_time / our_time >= STEP_TARGET
        name = f"{precision}, 32 x {accumulation}"
        print(f"{name:18}{our_time * 1e3:9.1f}{their_time * 1e3:9.1f}{their_time / our_time:9.2f}")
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
    parts = {"rounding": time_rounding, "steps": time_steps}
    with numerics.use_path(arguments.path):
        met = [part(arguments.rounds) for name, part in parts.items() if arguments.only in (None, name)]
    sys.exit(0 if all(met) else "A ratio misses its target.")


if __name__ == "__main__":
    main()
