"""The execution report: one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from html import escape
from typing import Iterable, Mapping, Sequence

import torch

from .chips import MIB
from .estimate import KINDS, Estimate
from .schedule import Passes, timeline, utilisation
from .timing import host_seconds

REPORT = "execution_report.html"

_COLOURS = dict(zip(KINDS, ("#0072b2", "#332288", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#999")))
_PASS_COLOURS = {"forward": "#0072b2", "backward, with any recomputation": "#d55e00"}
_LEFT, _WIDTH, _ROW = 56, 880, 30
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 960px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; margin: .8em 0; font-variant-numeric: tabular-nums }
th, td { padding: .3em .5em; border-bottom: 1px solid #ddd; text-align: right; overflow-wrap: normal }
th:first-child, td:first-child { text-align: left }
svg { width: 100%; font-size: 13px }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .9em }
.verdict { padding: .6em 1em; border-left: 6px solid; background: #f4f4f4; font-size: 1.1em }
.fits { border-color: #009e73 } .tight { border-color: #e69f00 } .too_large { border-color: #d55e00 }
"""


def report_page(estimate: Estimate, title: str, notes: Sequence[str] = ()) -> bytes:
    """It times the stages, which takes less than running three micro batches."""
    estimator = estimate.estimator
    seconds, untimed = host_seconds(estimator.survey)
    costs = estimator.by_segment(seconds)
    passes = [estimator.passes(stage, costs) for stage in estimate.stages]
    body = [
        f"<h1>Execution report: {escape(title)}</h1>",
        f'<p class="verdict {estimate.verdict}">{escape(estimate.describe())}</p>',
        _paragraph("Memory is an estimate, never checked against hardware. Times are this host's, not an IPU's."),
        *map(_paragraph, notes),
        *_memory(estimate),
        *_times(estimate, passes, untimed),
        *_timeline(estimate, passes),
    ]
    head = f'<meta charset="utf-8"><title>Execution report: {escape(title)}</title><style>{_STYLE}</style>'
    page = "\n".join(["<!DOCTYPE html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])
    return page.encode("utf-8", "backslashreplace")


def _memory(estimate: Estimate) -> list[str]:
    capacity, ipus = estimate.chip.capacity, estimate.ipus
    scale, shapes = _WIDTH / max(capacity, estimate.fullest.total_bytes), []
    for row, load in enumerate(ipus):
        start = 0
        for kind, size in load.memory.items():
            shapes.append(_bar(row, start * scale, size * scale, _COLOURS[kind], f"{kind}: {size / MIB:,.1f} MiB"))
            start += size
    limit, bottom = _LEFT + capacity * scale, len(ipus) * _ROW
    shapes.append(f'<path d="M{limit:.1f} 0V{bottom + 18}" stroke="#000" stroke-dasharray="4 3"/>')
    shapes.append(_label(limit - 5, bottom + 14, f"{estimate.chip.name}: {capacity // MIB} MiB", "end"))
    rows = [
        [
            f"IPU\xa0{load.ipu}",
            *(f"{size / MIB:,.1f}" for size in (*load.memory.values(), load.total_bytes)),
            f"{load.total_bytes / capacity:.0%}",
        ]
        for load in ipus
    ]
    names = {kind.replace("optimizer_", "optimiser "): colour for kind, colour in _COLOURS.items()}
    return [
        "<h2>Estimated memory of one replica</h2>",
        _chart(estimate, shapes, names, "Memory of each IPU"),
        _table(["MiB", *names, "total", "of chip"], rows),
    ]


def _times(estimate: Estimate, passes: list[Passes], untimed: list[str]) -> list[str]:
    work = [each.forward + each.backward for each in map(estimate.estimator.passes, estimate.stages)]
    rows = [
        [
            str(number),
            str(each.ipu),
            *(f"{1e3 * seconds:,.2f}" for seconds in (each.forward, each.backward)),
            f"{(each.forward + each.backward) / sum(other.forward + other.backward for other in passes):.0%}",
            f"{work[number] / sum(work):.0%}",
        ]
        for number, each in enumerate(passes)
    ]
    return [
        "<h2>Each stage's time on this host</h2>",
        _paragraph(
            "For one micro batch. Each operation ran by itself on the CPU, in float32, on tensors of its shapes "
            f"(best of 3, threads: {torch.get_num_threads()}). Backward includes any recomputation."
            + (f" Not timed: {', '.join(untimed)}." if untimed else "")
        ),
        _table(["Stage", "IPU", "Forward, ms", "Backward, ms", "Share on this host", "Estimated share on IPUs"], rows),
    ]


def _timeline(estimate: Estimate, passes: list[Passes]) -> list[str]:
    count = estimate.estimator.setting.accumulation
    shown = min(count, max(8, 4 * len(passes)))
    slots = timeline(estimate.schedule, passes, shown)
    end = max(slot.start + slot.length for slot in slots)
    rows, shapes = [load.ipu for load in estimate.ipus], []
    for slot in slots:
        name, colour = list(_PASS_COLOURS.items())[slot.backward]
        row, start, length = rows.index(slot.ipu), slot.start * _WIDTH / end, slot.length * _WIDTH / end
        shapes.append(_bar(row, start, length, colour, f"micro batch {slot.micro_batch + 1}: {name}"))
        if length > 16:
            shapes.append(_label(_LEFT + start + length / 2, row * _ROW + 17, slot.micro_batch + 1, "middle", "#fff"))
    bottom = len(rows) * _ROW + 14
    shapes += [_label(_LEFT, bottom, 0, "start"), _label(_LEFT + _WIDTH, bottom, f"{1e3 * end:,.1f} ms", "end")]
    return [
        "<h2>Timeline</h2>",
        _paragraph(
            f"The {estimate.schedule} schedule, drawn from the host's times above as if each IPU ran at once with the "
            f"others, for {shown} of a step's {count:,} micro batches. Utilisation over the whole step is "
            f"{utilisation(estimate.schedule, passes, count):.0%} with these times, and an estimated "
            f"{estimate.utilisation:.0%} on IPUs, where the bottleneck is IPU {estimate.bottleneck.ipu}."
        ),
        _chart(estimate, shapes, _PASS_COLOURS, "The pipeline's timeline"),
    ]


def _chart(estimate: Estimate, shapes: list[str], legend: Mapping[str, str], name: str) -> str:
    labels = [_label(0, row * _ROW + 17, f"IPU {load.ipu}", "start") for row, load in enumerate(estimate.ipus)]
    box = f"0 0 {_LEFT + _WIDTH + 2} {len(labels) * _ROW + 20}"
    keys = " ".join(f'<i style="background:{colour}"></i>{key}' for key, colour in legend.items())
    return f'<svg viewBox="{box}" role="img" aria-label="{escape(name)}">{"".join(labels + shapes)}</svg><p>{keys}</p>'


def _bar(row: int, start: float, length: float, colour: str, hint: str) -> str:
    place = f'x="{_LEFT + start:.2f}" y="{row * _ROW}" width="{length:.2f}" height="{_ROW - 6}"'
    outline = ' stroke="#fff" stroke-width=".5"' if length > 2 else ""
    return f'<rect {place} fill="{colour}"{outline}><title>{escape(hint)}</title></rect>'


def _label(x: float, y: float, text: object, anchor: str, colour: str = "#1a1a1a") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(str(text))}</text>'


def _paragraph(text: str) -> str:
    return f"<p>{escape(text, quote=False)}</p>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line("th", headings), *(line("td", row) for row in rows), "</table>"])
