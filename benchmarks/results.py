"""What a race on one workload measured, and its table."""

from __future__ import annotations

import statistics
from typing import NamedTuple, Sequence

from .contenders import FLOAT32_PEERS, NARROW
from .turns import ratios, with_spread


class Timed(NamedTuple):
    step_seconds: list[float]  # Of each round.
    first_step_seconds: float
    peak_megabytes: float
    threads: int
    loss_difference: float  # From the eager loop's, as a share of it.


class Race(NamedTuple):
    timed: dict[str, Timed]
    step_flops: int
    peak_rates: list[float]  # One core's FLOP/s in each round. Empty if the loop could not be built.

    @property
    def fastest_peer(self) -> str:
        """The one that `fp32` gains least on, so that noise among close peers does not favour us."""
        peers = [name for name in self.timed if name in FLOAT32_PEERS]
        reference = "fp32" if "fp32" in self.timed else "eager"
        return min(peers, key=lambda name: statistics.median(self.speeds(reference, name)))

    def speeds(self, name: str, other: str) -> list[float]:
        """In each round, the first's speed over the other's. Empty unless both raced."""
        if name not in self.timed or other not in self.timed:
            return []
        return ratios(self.timed[other].step_seconds, self.timed[name].step_seconds)

    def shares_of_peak(self, name: str) -> list[float]:
        if name not in self.timed:
            return []
        timed = self.timed[name]
        return ratios([self.step_flops / timed.threads / each for each in timed.step_seconds], self.peak_rates)

    def memory(self, name: str) -> list[float]:
        """Its peak over the eager loop's, if it raced."""
        return [self.timed[name].peak_megabytes / self.timed["eager"].peak_megabytes] if name in self.timed else []


def print_race(race: Race) -> None:
    rates = [each / 1e9 for each in race.peak_rates]
    peak = f" A core's peak is {with_spread(rates, 0)} GFLOP/s." if rates else ""
    print(f"A step is {race.step_flops / 1e9:.4g} GFLOP.{peak} The fastest float32 peer is {race.fastest_peer}.")
    print(
        f"{'':22}{'Step, ms':>10}  {'Speed / eager':22}{'/ fastest':>9}{'/ bfloat16':>12}{'Of peak':>9}"
        f"{'First step, s':>15}{'Peak MB':>9}{'/ eager':>9}{'Loss differs by':>17}"
    )
    for name, timed in race.timed.items():
        over_autocast = race.speeds(name, "stock-bfloat16") if name in NARROW else []
        print(
            f"{name:22}{1e3 * statistics.median(timed.step_seconds):10.1f}  "
            f"{with_spread(race.speeds(name, 'eager')):22}{_median(race.speeds(name, race.fastest_peer)):>9}"
            f"{_median(over_autocast):>12}{_median(race.shares_of_peak(name)):>9}{timed.first_step_seconds:15.1f}"
            f"{timed.peak_megabytes:9.0f}{_median(race.memory(name)):>9}{timed.loss_difference:17.0e}",
            flush=True,
        )


def _median(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f}" if values else ""
