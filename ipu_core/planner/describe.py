"""A layout and its remedies, as JSON values and as text."""

from __future__ import annotations

import shlex
from typing import Any, Sequence

from ipu_core.backend import profiling

from .advice import Remedy
from .layouts import Layout

_ROWS = {
    "weights": "Weights",
    "buffers": "Buffers",
    "accumulators": "Accumulators",
    "optimizer_state": "Optimiser state",
    "stash": "Stash",
    "activations": "Live activations",
    "temporaries": "Temporaries",
    "code": "Code",
    "total": "Total",
}


def as_json(layout: Layout, notes: Sequence[str], remedies: Sequence[Remedy]) -> dict[str, Any]:
    estimate: Any = layout.estimate
    ipus = [
        {
            "ipu": load.ipu,
            "layers": layers,
            "total_bytes": load.total_bytes,
            **{f"{kind}_bytes": size for kind, size in load.memory.items()},
            "work_seconds": load.picoseconds / 1e12,
        }
        for load, layers in zip(estimate.ipus, layout.layers_per_ipu)
    ]
    return {
        "verdict": estimate.verdict,
        "chip": estimate.chip.name,
        "capacity_bytes": estimate.chip.capacity,
        "ipus": ipus,
        "head_ipu": estimate.stages[-1].ipu,
        "bottleneck_ipu": estimate.bottleneck.ipu,
        "schedule": estimate.schedule,
        "utilisation": estimate.utilisation,
        "remedies": [_remedy(each) for each in remedies],
        "notes": list(notes),
        "unsupported": list(layout.breaches),
    }


def _remedy(remedy: Remedy) -> dict[str, Any]:
    estimate: Any = remedy.layout.estimate
    return {
        "change": remedy.what,
        "overrides": remedy.overrides,
        "verdict": estimate.verdict,
        "total_bytes": estimate.fullest.total_bytes,
        "utilisation": estimate.utilisation,
    }


def as_text(layout: Layout, notes: Sequence[str], remedies: Sequence[Remedy]) -> str:
    plan, estimate = as_json(layout, notes, remedies), layout.estimate
    assert estimate
    ipus, capacity = plan["ipus"], plan["capacity_bytes"]
    work = sum(each["work_seconds"] for each in ipus)
    table = {
        "": [f"IPU {each['ipu']}" for each in ipus],
        "Layers": [str(each["layers"]) for each in ipus],
        **{
            f"{name}, MiB": [f"{each[f'{kind}_bytes'] / profiling.MIB:,.1f}" for each in ipus]
            for kind, name in _ROWS.items()
        },
        "Of the chip": [f"{each['total_bytes'] / capacity:.0%}" for each in ipus],
        "Work, ms at peak": [f"{1e3 * each['work_seconds']:,.3f}" for each in ipus],
        "Share of the work": [f"{each['work_seconds'] / work:.0%}" for each in ipus],
    }
    width = 2 + max(len(cell) for cells in table.values() for cell in cells)
    lines = [name.ljust(22) + "".join(cell.rjust(width) for cell in cells) for name, cells in table.items()]
    lines += ["", *notes]
    if len(ipus) > 1:
        lines.append(
            f"The stem is on IPU 0 and the head on IPU {plan['head_ipu']}. The bottleneck is IPU "
            f"{plan['bottleneck_ipu']}, and the {plan['schedule']} pipeline's utilisation is {plan['utilisation']:.0%}."
        )
    lines += ["These are estimates, fitted to published configurations and not checked against hardware.", ""]
    lines.append(f"Verdict: {estimate.describe()}")
    lines += [f"Not on an IPU: {each}" for each in layout.breaches]
    lines += layout.warnings
    if plan["verdict"] == "too_large":
        lines.append("Any one of these would fit:" if remedies else "Nothing that we tried would fit.")
    for each in plan["remedies"]:
        outcome = f"{each['verdict']} at {each['total_bytes'] / capacity:.0%}, utilisation {each['utilisation']:.0%}"
        lines.append(f"  {shlex.join(each['overrides'])}  ({each['change']}: {outcome})")
    return "\n".join(lines)
