"""Times a training step beside its peers, with the same model, batches and threads.

Run it from the repository's root: `python -m benchmarks.training`. A ratio is one round's speed over the eager
loop's in that round, so above 1 is faster. It exits 1 if a contender's first losses are not the eager loop's.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys

from .contenders import CONTENDERS, IN_FLOAT16, OURS
from .turns import Runner, ratios, with_spread
from .workloads import WORKLOADS, Workload

_TURN_SECONDS = 0.4
_ROUNDS = 7
_SLOW_STEP_SECONDS, _SLOW_ROUNDS = 5, 2
_COMPARED_STEPS = 3  # The third has the first's batch again, so the fall in its loss tests the updates.
_FALL_TOLERANCE = 0.1
_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 1e-2


def race(workload: Workload, names: list[str], arguments: argparse.Namespace) -> dict[str, float]:
    """Prints a table, and returns each contender's median ratio."""
    with contextlib.ExitStack() as stack:
        runners = []
        for name in names:
            runner = stack.enter_context(
                contextlib.closing(Runner(name, workload, arguments.threads, arguments.patience))
            )
            try:
                runner.warm_up(_TURN_SECONDS)
                runners.append(runner)
            except TimeoutError as error:
                runner.close()
                if name in ("eager", *OURS):
                    raise
                print(f"{name:22}left out: {error}")
        eager, rounds = runners[0], arguments.rounds or _ROUNDS
        while len(eager.step_seconds) < rounds or any(len(each.losses) < _COMPARED_STEPS for each in runners):
            for runner in runners:
                runner.take_turn(_TURN_SECONDS)
            if eager.step_seconds[0] > _SLOW_STEP_SECONDS:
                rounds = arguments.rounds or _SLOW_ROUNDS
        print(
            f"{'':22}{'Step, ms':>10}  {'Speed / eager':22}{'First step, s':>14}{'Peak MB':>9}{'Loss differs by':>17}"
        )
        return {runner.name: report(runner, eager) for runner in runners}


def report(runner: Runner, eager: Runner) -> float:
    speeds = ratios(eager.step_seconds, runner.step_seconds)
    differences = [abs(each - 1) for each in ratios(runner.losses[:_COMPARED_STEPS], eager.losses)]
    print(
        f"{runner.name:22}{1e3 * statistics.median(runner.step_seconds):10.1f}  {with_spread(speeds):22}"
        f"{runner.first_step_seconds:14.1f}{runner.peak_megabytes:9.0f}{max(differences):17.0e}",
        flush=True,
    )
    tolerance = _FLOAT16_TOLERANCE if runner.name in IN_FLOAT16 else _FLOAT32_TOLERANCE
    fall, eager_fall = (each.losses[0] - each.losses[2] for each in (runner, eager))
    if not (all(each <= tolerance for each in differences) and abs(fall / eager_fall - 1) <= _FALL_TOLERANCE):
        sys.exit(
            f"{runner.name} has the losses {runner.losses[:_COMPARED_STEPS]}, not {eager.losses[:_COMPARED_STEPS]}."
        )
    return statistics.median(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--rounds", type=int, help=f"by default {_ROUNDS}, or {_SLOW_ROUNDS} where a step takes seconds"
    )
    parser.add_argument("--patience", type=float, default=200, help="seconds to wait for a step")
    arguments = parser.parse_args()
    names = list(dict.fromkeys(["eager", *arguments.contenders]))
    results = []
    for name in arguments.workloads:
        print(f"\n{name}", flush=True)
        results.append(race(WORKLOADS[name], names, arguments))
    print(f"\n{'Speed / eager':22}{'Geometric mean':>15}{'Least':>8}{'Workloads':>11}")
    for name in names[1:]:
        speeds = [each[name] for each in results if name in each]
        if speeds:
            print(f"{name:22}{statistics.geometric_mean(speeds):15.2f}{min(speeds):8.2f}{len(speeds):11}")


if __name__ == "__main__":
    main()
