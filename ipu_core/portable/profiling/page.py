"""The execution report: one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch

from ipu_core import pages

from .chips import MIB
from .estimate import KINDS, Estimate
from .measured import Measured
from .schedule import Passes, Slot, timeline, utilisation
from .timing import host_seconds

REPORT = "execution_report.html"

_COLOURS = dict(zip(KINDS, ("#0072b2", "#332288", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#999")))
_PASS_COLOURS = {"forward": "#0072b2", "backward, with any recomputation": "#d55e00"}
_NARROWEST_NUMBERED = 0.02  # As a share of the timeline.


def report_page(estimate: Estimate, title: str, notes: Sequence[str] = (), measured: Measured | None = None) -> bytes:
    """It times the stages, which takes less than running three micro batches."""
    estimator = estimate.estimator
    seconds, untimed = host_seconds(estimator.survey)
    costs = estimator.by_segment(seconds)
    passes = [estimator.passes(stage, costs) for stage in estimate.stages]
    count = estimator.setting.accumulation
    shown = min(count, max(8, 4 * len(passes)))
    page = pages.render(
        Path(__file__).with_name("page.html"),
        title=title,
        notes=notes,
        estimate=estimate,
        mib=MIB,
        memory_chart=_memory_chart(estimate),
        memory_colours={kind.replace("optimizer_", "optimiser "): colour for kind, colour in _COLOURS.items()},
        threads=torch.get_num_threads(),
        untimed=untimed,
        passes=passes,
        host_shares=_shares(passes),
        ipu_shares=_shares(list(map(estimator.passes, estimate.stages))),
        count=count,
        shown=shown,
        utilisation=utilisation(estimate.schedule, passes, count),
        timeline_chart=_timeline_chart(estimate, passes, shown),
        pass_colours=_PASS_COLOURS,
        measured=measured,
        measured_chart=measured and _measured_chart(measured, shown),
        measured_shares=measured and _shares(measured.passes),
        predicted_shares=measured and _shares_by_process(estimate, passes, len(measured.passes)),
    )
    return page.encode("utf-8", "backslashreplace")


def _shares(passes: Sequence[Passes]) -> list[float]:
    work = [each.forward + each.backward for each in passes]
    return [each / sum(work) for each in work]


def _shares_by_process(estimate: Estimate, passes: Sequence[Passes], count: int) -> list[float]:
    """The processes take equal runs of the IPUs. A stage that returns to the first IPU stays in the last process."""
    shares, ipus = [0.0] * count, len(estimate.ipus)
    for stage, share in enumerate(_shares(passes)):
        shares[min(stage, ipus - 1) * count // ipus] += share
    return shares


def _memory_chart(estimate: Estimate) -> str:
    capacity = estimate.chip.capacity // MIB
    rows = [f"IPU {load.ipu}" for load in estimate.ipus]
    with _chart_of_rows(rows, f"MiB. The dashed line is the {estimate.chip.name}'s {capacity} MiB") as axes:
        for row, load in enumerate(estimate.ipus):
            start = 0
            for kind, size in load.memory.items():
                hint = pages.tooltip(f"{kind}: {size / MIB:,.1f} MiB")
                axes.barh(row, size / MIB, left=start / MIB, color=_COLOURS[kind], **hint)
                start += size
        axes.axvline(capacity, color="black", linestyle="--", linewidth=1)
        axes.set_xlim(0, 1.01 * max(capacity, estimate.fullest.total_bytes / MIB))
        return pages.as_svg(axes, "Memory of each IPU")


def _timeline_chart(estimate: Estimate, passes: list[Passes], shown: int) -> str:
    rows = {load.ipu: f"IPU {load.ipu}" for load in estimate.ipus}
    return _chart_of_slots(timeline(estimate.schedule, passes, shown), rows, "The pipeline's timeline")


def _measured_chart(measured: Measured, shown: int) -> str:
    rows = {each.ipu: f"Proc. {each.ipu}" for each in measured.passes}
    return _chart_of_slots([slot for slot in measured.slots if slot.micro_batch < shown], rows, "The measured timeline")


def _chart_of_slots(slots: Sequence[Slot], names: dict[int, str], title: str) -> str:
    end, rows = max(slot.start + slot.length for slot in slots), list(names)
    with _chart_of_rows(list(names.values()), "ms") as axes:
        for slot in slots:
            name, colour = list(_PASS_COLOURS.items())[slot.backward]
            row, start, length = rows.index(slot.ipu), 1e3 * slot.start, 1e3 * slot.length
            hint = pages.tooltip(f"micro batch {slot.micro_batch + 1}: {name}")
            axes.barh(row, length, left=start, color=colour, edgecolor="white", linewidth=0.3, **hint)
            if slot.length > _NARROWEST_NUMBERED * end:
                axes.text(start + length / 2, row, slot.micro_batch + 1, color="white", ha="center", va="center")
        axes.set_xlim(0, 1e3 * end)
        return pages.as_svg(axes, title)


@contextlib.contextmanager
def _chart_of_rows(names: Sequence[str], x_name: str) -> Iterator[Any]:
    count = len(names)
    height = 0.55 + 0.33 * count
    with pages.new_chart(10, height, left=0.06, right=0.98, bottom=0.5 / height, top=1) as axes:
        axes.set_yticks(range(count), names)
        axes.set(xlabel=x_name, ylim=(count - 0.5, -0.5))
        yield axes
