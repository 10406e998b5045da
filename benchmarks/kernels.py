"""Times the float16 kernels against torch's float32, interleaved so that a busy machine slows both alike.

Run it from the repository's root: `python -m benchmarks.kernels`. A ratio above 1 means that ours is faster.
"""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial
from typing import Callable, Sequence

import torch

from ipu_core import numerics

CLOCK = time.thread_time  # The calling thread works or spins throughout, and this leaves out other processes' turns.
KEY = numerics.Keys([1])
Call = Callable[[], object]


def seconds(call: Call, repeats: int = 1) -> float:
    start = CLOCK()
    for _ in range(repeats):
        call()
    return (CLOCK() - start) / repeats


def race(calls: Sequence[Call], rounds: int) -> list[float]:
    """Return each call's median time."""
    for call in calls:
        call()
    repeats = [max(1, int(0.002 / seconds(call))) for call in calls]
    times = [list(map(seconds, calls, repeats)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape).half().float()


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def round_with_torch(x: torch.Tensor, keys: numerics.Keys) -> None:
    with numerics.use_path("torch"):
        numerics.round_half_(x, keys)


def time_rounding(rounds: int) -> None:
    print("\nRounding: stochastic time, then speed over a tensor copy's, and over the torch fallback's")
    print(f"{'':40}{'us':>9}{'nearest':>9}{'stoch.':>9}{'tallied':>9}{'fallback':>9}")
    cases = [
        ("[1]", torch.randn(1), 1),
        ("[136,64] transposed", torch.randn(64, 136).t(), 1),
        ("[16,136,64], 16 keys", torch.randn(16, 136, 64), 16),
        ("[16,136,64], 16 keys, not outermost", torch.randn(136, 16, 64).transpose(0, 1), 16),
        ("[16,8,4,17,17], 16 keys", torch.randn(16, 8, 4, 17, 17), 16),
        ("[32,16,32,32]", torch.randn(32, 16, 32, 32), 1),
        ("[32,16,32,32] channels-last", channels_last(torch.randn(32, 16, 32, 32)), 1),
        ("[32,16,32,32] 5% subnormal", torch.randn(32, 16, 32, 32) * 1e-3, 1),
    ]
    for name, x, key_count in cases:
        keys = numerics.Keys(range(key_count))
        calls: list[Call] = [
            partial(torch.empty_like(x).copy_, x),
            partial(numerics.round_half_, x),
            partial(numerics.round_half_, x, keys),
            partial(numerics.round_half_, x, keys, 0, numerics.Tally()),
            partial(round_with_torch, x, keys),
        ]
        copy, nearest, stochastic, tallied, fallback = race(calls, rounds)
        ratios = (copy / nearest, copy / stochastic, copy / tallied, fallback / stochastic)
        print(f"{name:40}{stochastic * 1e6:9.1f}" + "".join(f"{ratio:9.2f}" for ratio in ratios))


def time_matmuls(rounds: int) -> None:
    print("\nMatmul with stochastic half partials: time, then speed over float32's")
    cases = [
        (halves(136, 64), halves(64, 64).t()),
        (halves(136, 64).t(), halves(136, 256)),
        (halves(32, 17, 16), halves(32, 16, 17)),
        (halves(32, 17, 17), halves(32, 17, 16)),
        (halves(512, 512), halves(512, 512)),
    ]
    for a, b in cases:
        theirs, ours = race([partial(a.matmul, b), partial(numerics.matmul_half_partials, a, b, KEY)], rounds)
        print(f"{f'{list(a.shape)} x {list(b.shape)}':40}{ours * 1e6:9.1f}{theirs / ours:9.2f}")


def time_convolutions(rounds: int) -> None:
    print("\n3x3 convolution with stochastic half partials, channels-last: speed over float32's")
    print(f"{'':40}{'forward':>9}{'input':>9}{'weight':>9}")
    cases = [
        (1, 32, 28, 1),
        (3, 16, 32, 1),
        (16, 16, 32, 1),
        (16, 32, 32, 2),
        (32, 32, 16, 1),
        (64, 64, 8, 1),
    ]
    for inputs, outputs, side, stride in cases:
        x, weight = (
            channels_last(halves(32, inputs, side, side)),
            channels_last(halves(outputs, inputs, 3, 3)),
        )
        sizes = ([stride] * 2, [1, 1], [1, 1])
        grad = channels_last(halves(32, outputs, side // stride, side // stride))
        backward = partial(torch.ops.aten.convolution_backward, grad, x, weight, None, *sizes, False, [0, 0], 1)
        calls: list[Call] = [
            partial(torch.conv2d, x, weight, None, *sizes),
            partial(numerics.conv_half_partials, x, weight, *sizes, 1, KEY),
            partial(backward, [True, False, False]),
            partial(numerics.conv_input_grad_half_partials, grad, weight, x.shape, *sizes, 1, KEY),
            partial(backward, [False, True, False]),
            partial(numerics.conv_weight_grad_half_partials, grad, x, weight.shape, *sizes, 1, KEY),
        ]
        times = race(calls, rounds)
        name = f"{list(x.shape)} to {outputs}, stride {stride}"
        print(f"{name:40}" + "".join(f"{theirs / ours:9.2f}" for theirs, ours in zip(times[::2], times[1::2])))


def main() -> None:
    paths = numerics.available_paths()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9, help="timings to take the median of")
    parser.add_argument("--path", choices=paths, default=paths[0])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, path {arguments.path}, threads {arguments.threads}")
    with numerics.use_path(arguments.path):
        time_rounding(arguments.rounds)
        time_matmuls(arguments.rounds)
        time_convolutions(arguments.rounds)


if __name__ == "__main__":
    main()
