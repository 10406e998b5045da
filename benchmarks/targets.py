"""The targets for speed and memory, each printed beside what was measured."""

from __future__ import annotations

import statistics
from typing import Iterator, Mapping, NamedTuple, Sequence

from .contenders import NARROW
from .lineups import OTHER_CHECKOUT, SCALED, TWO_THREADS
from .results import Race
from .turns import with_spread
from .workloads import IMAGE_WORKLOADS

TRANSFORMERS, LARGE_VOCABULARIES = ("gpt2-8x4", "bert-8x2", "vit_b16-2x8"), ("gpt2-50k-8x4", "distilgpt2-8")
_STRONG_PEERS = ("tuned-eager", "torch.compile")  # Without them, the fastest peer may not have raced.


class Row(NamedTuple):
    label: str
    values: Sequence[float]  # Of each round. Empty if it was not measured.
    target: float
    at_most: bool = False
    unjudged: str = ""  # Why the figure cannot be held to the target.

    @property
    def verdict(self) -> str:
        if not self.values:
            return "not measured"
        if self.unjudged:
            return f"not judged: {self.unjudged}"
        if self._meets(statistics.median(self.values)):
            return "met"
        return "missed, but met in some rounds" if any(map(self._meets, self.values)) else "missed"

    def _meets(self, value: float) -> bool:
        return value <= self.target if self.at_most else value >= self.target

    def __str__(self) -> str:
        figure = with_spread(self.values) if len(self.values) > 1 else "".join(f"{each:.2f}" for each in self.values)
        target = f"at {'most' if self.at_most else 'least'} {self.target:g}"
        return f"  {self.label:40}{figure:22}{target:16}{self.verdict}"


def sections(races: Mapping[str, Race], has_bfloat16: bool) -> dict[str, list[Row]]:
    """By heading."""
    each = list(_over_fastest_peer(races, "fp32", 1.1))
    medians = [statistics.median(row.values) for row in each if row.values]
    mean = [statistics.geometric_mean(medians)] if len(medians) == len(each) else []
    doubt = next((row.unjudged for row in each if row.unjudged), "")
    raced = {name: races[name] for name in TRANSFORMERS if name in races}
    no_bfloat16 = "" if has_bfloat16 else "no bfloat16 dot products"
    memory = {name: races[name].memory("fp32") if name in races else [] for name in LARGE_VOCABULARIES}
    return {
        "fp32 / the fastest float32 peer": [*each, Row("Geometric mean", mean, 1.25, unjudged=doubt)],
        "Or else fp32's share of the peak": [
            Row(name, raced[name].shares_of_peak("fp32") if name in raced else [], 0.8) for name in TRANSFORMERS
        ],
        "fp16_sr / the fastest float32 peer": list(_over_fastest_peer(races, "fp16_sr", 1.1)),
        "Narrow formats / stock bfloat16 autocast": _measured(
            "stock-bfloat16 and a format",
            [
                Row(f"{name}, {ours}", race.speeds(ours, "stock-bfloat16"), 1.0, unjudged=no_bfloat16)
                for name, race in raced.items()
                for ours in NARROW
            ],
            1.0,
        ),
        "Two threads / one, which needs an idle machine": _measured(
            f"fp32 and fp32{TWO_THREADS}",
            [
                Row(f"{name}, {one}", race.speeds(one + TWO_THREADS, one), 1.7, unjudged="a peer" * (one != "fp32"))
                for name, race in races.items()
                for one in SCALED
            ],
            1.7,
        ),
        "Peak memory in fp32 / the eager loop's": [Row(*each, 0.6, at_most=True) for each in memory.items()],
        "The image workloads / another checkout": _measured(
            "--against, or make's AGAINST",
            [
                Row(f"{name}, {ours}", race.speeds(ours, ours + OTHER_CHECKOUT), 1.0)
                for name, race in races.items()
                for ours in race.timed
                if name in IMAGE_WORKLOADS
            ],
            1.0,
        ),
    }


def print_targets(races: Mapping[str, Race], has_bfloat16: bool) -> None:
    print(f"\n{'Targets':42}{'Measured':22}Target")
    for heading, rows in sections(races, has_bfloat16).items():
        print(heading, *rows, sep="\n")


def _over_fastest_peer(races: Mapping[str, Race], ours: str, target: float) -> Iterator[Row]:
    for name in TRANSFORMERS:
        if name not in races:
            yield Row(name, [], target)
            continue
        race = races[name]
        absent = " or ".join(peer for peer in _STRONG_PEERS if peer not in race.timed)
        speeds = race.speeds(ours, race.fastest_peer)
        yield Row(f"{name}, over {race.fastest_peer}", speeds, target, unjudged=absent and f"no {absent}")


def _measured(needs: str, rows: list[Row], target: float) -> list[Row]:
    return [row for row in rows if row.values] or [Row(f"Needs {needs}", [], target)]
