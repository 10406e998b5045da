"""Times a training step beside its peers, with the same model, batches and threads, and prints the targets.

Run it from the repository's root: `python -m benchmarks.training`. A ratio is one round's speed over another
contender's in that round, so above 1 is faster. It exits 1 if a contender's first losses are not the eager loop's,
but not for a missed target.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path
from typing import Sequence

import torch

from .contenders import IN_8_BITS, IN_16_BITS, OURS, step_flops
from .lineups import CHOICES, lineup
from .peak import NoPeak, Peak, has_bfloat16_dot_products
from .results import Race, Timed, print_race
from .targets import print_targets
from .turns import Clock, Runner, ratios
from .workloads import IMAGE_WORKLOADS, TEXT_WORKLOADS, WORKLOADS

_TURN_SECONDS, _PEAK_SECONDS = 0.4, 0.2
_ROUNDS = 7
_SLOW_STEP_SECONDS, _SLOW_ROUNDS = 5, 2
_COMPARED_STEPS = 3  # The third has the first's batch again, so the fall in its loss tests the updates.
_FALL_TOLERANCE = 0.1
_FLOAT32_TOLERANCE = 1e-3
_TOLERANCES = {**dict.fromkeys(IN_16_BITS, 1e-2), **dict.fromkeys(IN_8_BITS, 2e-2)}


def race(workload: str, peak: Peak | None, arguments: argparse.Namespace) -> Race:
    """Prints a table."""
    clock, flops = time.process_time if arguments.cpu_time else time.perf_counter, step_flops(WORKLOADS[workload])
    with contextlib.ExitStack() as stack:
        runners, peak_rates = _warmed_up(workload, clock, arguments, stack), []
        eager, rounds = runners["eager"], arguments.rounds or _ROUNDS
        while len(eager.step_seconds) < rounds or any(len(each.losses) < _COMPARED_STEPS for each in runners.values()):
            if peak:
                peak_rates.append(peak.flops_per_second(_PEAK_SECONDS, clock))
            for runner in runners.values():
                runner.take_turn(_TURN_SECONDS)
            if eager.step_seconds[0] > _SLOW_STEP_SECONDS:
                rounds = arguments.rounds or _SLOW_ROUNDS
        result = Race({name: _timed(runner, eager) for name, runner in runners.items()}, flops, peak_rates)
    print_race(result)
    for name, runner in runners.items():
        if not losses_agree(runner.name, runner.losses, eager.losses):
            sys.exit(f"{name} has the losses {runner.losses[:_COMPARED_STEPS]}, not {eager.losses[:_COMPARED_STEPS]}.")
    return result


def _warmed_up(
    workload: str, clock: Clock, arguments: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[str, Runner]:
    entries, left_out = lineup(workload, arguments.contenders, arguments.threads, arguments.cpu_time, arguments.against)
    runners, settings = {}, (arguments.patience, clock, arguments.compile_cache)
    for entry in entries:
        runner = Runner(entry.contender, WORKLOADS[workload], entry.threads, *settings, entry.checkout)
        stack.callback(runner.close)
        try:
            runner.warm_up(_TURN_SECONDS)
            runners[entry.name] = runner
        except TimeoutError as error:
            runner.close()
            if entry.contender in ("eager", *OURS):
                raise
            left_out[entry.name] = str(error)
    for name, reason in left_out.items():
        print(f"{name:22}left out: {reason}", flush=True)
    return runners


def _timed(runner: Runner, eager: Runner) -> Timed:
    difference = max(_differences(runner.losses, eager.losses))
    return Timed(runner.step_seconds, runner.first_step_seconds, runner.peak_megabytes, runner.threads, difference)


def _differences(losses: Sequence[float], eager: Sequence[float]) -> list[float]:
    return [abs(each - 1) for each in ratios(losses[:_COMPARED_STEPS], eager)]


def losses_agree(contender: str, losses: Sequence[float], eager: Sequence[float]) -> bool:
    tolerance = _TOLERANCES.get(contender, _FLOAT32_TOLERANCE)
    fall, eager_fall = (each[0] - each[2] for each in (losses, eager))
    is_close = all(each <= tolerance for each in _differences(losses, eager))
    return is_close and abs(fall / eager_fall - 1) <= _FALL_TOLERANCE


def print_means(kind: str, races: Sequence[Race]) -> None:
    print(f"\n{f'Speed / eager, {kind}':22}{'Geometric mean':>15}{'Least':>8}{'Workloads':>11}")
    for name in dict.fromkeys(name for each in races for name in each.timed if name != "eager"):
        speeds = [statistics.median(each.speeds(name, "eager")) for each in races if name in each.timed]
        print(f"{name:22}{statistics.geometric_mean(speeds):15.2f}{min(speeds):8.2f}{len(speeds):11}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CHOICES, help="by default, those that suit each workload")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--rounds", type=int, help=f"by default {_ROUNDS}, or {_SLOW_ROUNDS} where a step takes seconds"
    )
    parser.add_argument("--patience", type=float, default=200, help="seconds to wait for a step")
    parser.add_argument("--cpu-time", action="store_true", help="time by each process's CPU time, on a busy machine")
    parser.add_argument("--against", type=_absolute, metavar="CHECKOUT", help="also race that folder's ipu_core")
    parser.add_argument("--compile-cache", type=_absolute, metavar="FOLDER", help="keep torch.compile's cache here")
    arguments = parser.parse_args()
    if arguments.cpu_time and arguments.threads != 1:
        parser.error("--cpu-time adds up all threads' time, so it needs --threads 1.")
    if arguments.against and not (arguments.against / "ipu_core/__init__.py").is_file():
        parser.error(f"--against needs a checkout of this project, but {arguments.against} has no ipu_core.")
    return arguments


def _absolute(path: str) -> Path:
    return Path(path).resolve()


def main() -> None:
    arguments, has_bfloat16 = parse(), has_bfloat16_dot_products()
    torch.set_num_threads(1)  # Idle threads of this process would spin during the others' turns.
    print(f"torch {torch.__version__}, timed by {'CPU time' if arguments.cpu_time else 'the wall clock'}.")
    print(f"This CPU has {'' if has_bfloat16 else 'no '}bfloat16 dot products.")
    try:
        peak = Peak()
        print(f"Its peak is that of float32 FMAs on vectors of {peak.vector_bits} bits.")
    except NoPeak as error:
        peak = None
        print(f"Its peak is left out: {error}.")
    races = {}
    for name in arguments.workloads:
        print(f"\n{name}", flush=True)
        races[name] = race(name, peak, arguments)
    for kind, names in (("images", IMAGE_WORKLOADS), ("texts", TEXT_WORKLOADS)):
        if raced := [races[name] for name in names if name in races]:
            print_means(kind, raced)
    print_targets(races, has_bfloat16)


if __name__ == "__main__":
    main()
