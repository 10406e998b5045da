"""Who races on each workload."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, Sequence

from .contenders import CONTENDERS, NARROW, OURS
from .workloads import WORKLOADS, AnyWorkload, TextWorkload

TWO_THREADS, OTHER_CHECKOUT = "-2-threads", "-other"  # They end a contender's name.
SCALED = ("fp32", "tuned-eager")
CHOICES = (*CONTENDERS, *(name + TWO_THREADS for name in SCALED))

_ON_IMAGES = ("fp32", "fp16_sr", "half-partials", "tuned-eager", "lightning", "torch.compile", "stock-float16", "keras")
_ON_TRANSFORMERS = ("fp32", "fp16_sr", "tuned-eager", "torch.compile", "hf-trainer")
_ON_TEXTS = (*_ON_TRANSFORMERS, *NARROW, "stock-bfloat16", *(name + TWO_THREADS for name in SCALED))
# Where a step takes seconds and a process gigabytes, only those that a target needs.
_USUAL = {
    "vit_b16-2x8": _ON_TRANSFORMERS,
    "gpt2-8x4": _ON_TEXTS,
    "bert-8x2": _ON_TEXTS,
    "gpt2-50k-8x4": ("fp32", "fp16_sr", "tuned-eager"),
    "distilgpt2-8": ("fp32", "fp16_sr", "tuned-eager"),
}


class Entry(NamedTuple):
    name: str
    contender: str
    threads: int
    checkout: Path | None = None


def lineup(
    workload: str, chosen: Sequence[str] | None, threads: int, cpu_time: bool, against: Path | None
) -> tuple[list[Entry], dict[str, str]]:
    """The entries, with the eager loop first, and the reason for each name that is left out."""
    entries, left_out = [], {}
    for name in dict.fromkeys(["eager", *(chosen or _USUAL.get(workload, _ON_IMAGES))]):
        contender = name.replace(TWO_THREADS, "")
        reason = _unsuited(name, WORKLOADS[workload]) if name == contender else _not_scaled(threads, cpu_time)
        if reason:
            left_out[name] = reason
            continue
        entries.append(Entry(name, contender, threads if name == contender else 2))
        if against and name in OURS and name not in NARROW:
            entries.append(Entry(name + OTHER_CHECKOUT, contender, threads, against))
    return entries, left_out


def _unsuited(name: str, workload: AnyWorkload) -> str | None:
    if isinstance(workload, TextWorkload):
        return "it trains only our image models" if name in ("lightning", "keras") else None
    return "it needs a `transformers` model" if name == "hf-trainer" and not workload.has_stock_model else None


def _not_scaled(threads: int, cpu_time: bool) -> str | None:
    if threads != 1:
        return "it is compared with --threads 1"
    if cpu_time:
        return "CPU time cannot show what a second thread gains"
    return "there is only one core" if len(os.sched_getaffinity(0)) < 2 else None
