"""What a report's numbers were measured on: the device and the data."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from ipu_core.sweeps.results import Result


def describe(runs: Sequence[Result]) -> dict[str, Any]:
    """`emulated` is true if any of them was, and None if none got as far as a device."""
    started = [run for run in runs if run.summary.get("device")]
    return {
        "ran_on": _each_once(_device, started),
        "emulated": any(map(_is_emulated, started)) if started else None,
        "dataset": _each_once(_data, started),
    }


def _each_once(name: Callable[[Result], str], runs: Iterable[Result]) -> str:
    return "; ".join(dict.fromkeys(map(name, runs)))


def _is_emulated(run: Result) -> bool:
    return bool(run.summary.get("emulated", run.summary["device"] != "ipu"))


def _device(run: Result) -> str:
    if not _is_emulated(run):
        return "IPU hardware"
    processor = run.summary.get("processor")
    return f"an IPU emulated on {run.summary['device']}{f' ({processor})' if processor else ''}"


def _data(run: Result) -> str:
    data, samples = run.values.get("data"), run.summary.get("samples")
    data = data if isinstance(data, dict) else {}
    name = str(data.get("_target_", "unknown")).replace("ipu_core.data.", "")
    details = [str(data[key]) for key in ("root", "csv", "val_csv") if data.get(key)]
    if isinstance(samples, dict) and all(type(samples.get(split)) is int for split in ("train", "val")):
        test = f", and {samples['test']:,} for the test" if type(samples.get("test")) is int else ""
        details.append(f"{samples['train']:,} training and {samples['val']:,} validation samples{test}")
    return f"{name} ({', '.join(details)})" if details else name
