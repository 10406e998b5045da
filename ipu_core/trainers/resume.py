"""Going on with a run from its last whole checkpoint."""

from __future__ import annotations

import dataclasses
import datetime
import logging
from typing import Any, Mapping

import torch

from ipu_core.config import Config, InputError
from ipu_core.config.parse import spell
from ipu_core.config.rules import list_of, whole
from ipu_core.runs import folder as files
from ipu_core.runs import outcome
from ipu_core.runs.checkpoints import Checkpoint

from .interruption import signals
from .run import Prepared, misses_fit, prepare, train

_log = logging.getLogger(__name__)


def resume(
    folder: files.RunFolder,
    summary: Mapping[str, Any],
    config: Config,
    resolved: Mapping[str, Any],
    changes: Mapping[str, list[Any]],
) -> int:
    """Returns the exit code. The folder is left as it was until nothing can refuse the resume."""
    with signals.stopping_at_once():
        checkpoint, damaged = folder.checkpoints.latest()
        _check_start(checkpoint, [str(error) for error in damaged.values()], summary)
        progress = checkpoint.progress if checkpoint else None
        threads = progress["runtime"].get("threads") if progress else None
        if threads:
            torch.set_num_threads(threads)
        config = _with_its_split(config, summary) if checkpoint else config
        prepared = prepare(config, resolved, summary.get("overridden", ()), checkpoint)
        if misses_fit(prepared):
            return outcome.REQUIREMENT_MISSED
        warnings = [f"Warning: {error} The one before it is used." for error in damaged.values()]
        warnings += _check_surroundings(progress, prepared) if progress else []

    step = progress["step"] if progress else 0
    for path in damaged:
        folder.checkpoints.set_aside(path)
    folder.checkpoints.clear_scratch()
    if changes or checkpoint is None:
        folder.write_config(prepared.resolved)
    notes = [
        f"Resuming from {checkpoint.path.name}." if checkpoint else "There is no checkpoint, so the run starts anew."
    ]
    notes += [f"From here on {key}={spell(new)}, where it was {spell(old)}." for key, (old, new) in changes.items()]
    when = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    resumes = [*summary.get("resumes", ()), {"step": step, "time": when, "changes": dict(changes)}]
    del checkpoint  # It holds a copy of all the weights and state.
    return train(prepared, folder, progress, {**summary, "resumes": resumes}, notes, warnings)


def _with_its_split(config: Config, summary: Mapping[str, Any]) -> Config:
    """`auto` may choose another by now, with other settings or another release."""
    split = summary.get("layers_per_ipu")
    if config.ipu.layers_per_ipu != "auto" or not list_of(whole(0), config.ipu.stages).accepts(split):
        return config
    return dataclasses.replace(config, ipu=dataclasses.replace(config.ipu, layers_per_ipu=split))  # type: ignore[arg-type]


def _check_start(checkpoint: Checkpoint | None, damage: list[str], summary: Mapping[str, Any]) -> None:
    if checkpoint is None and damage:
        raise InputError(*damage, "No whole checkpoint is left. To start the run anew, remove its checkpoints folder.")
    if checkpoint is None and summary.get("status") == "finished":
        raise InputError("This run finished, and has no checkpoint to go on from. Train anew with weights_from=RUN.")


def _check_surroundings(progress: Mapping[str, Any], prepared: Prepared) -> list[str]:
    """Refuses what would make it another run. Returns warnings of what may change its last bits."""
    now, step = prepared.setting, progress["step"]
    if now["device"] != progress["device"]:
        raise InputError(
            f"This run's state is that of device={progress['device']}, and cannot go on with device={now['device']}. "
            f"Add device={progress['device']}, or train anew with weights_from=RUN."
        )
    before, after = ((each["samples"], (each.get("data") or {}).get("fingerprint")) for each in (progress, now))
    if before != after:
        raise InputError(
            f"The data has changed since this run began: it had {_described(*before)}, and now has "
            f"{_described(*after)}. Point data.root at the same data, or train anew with weights_from=RUN."
        )
    if step > prepared.steps.total:
        limit = prepared.steps.limited_by
        raise InputError(
            f"With this {limit}, the run would end at step {prepared.steps.total:,}, but it is at {step:,}."
        )
    old, new = ({"the processor": each["processor"], **each["versions"]} for each in (progress, now))
    changed = [f"{name} was {old[name]}, and is {new[name]}" for name in old if new.get(name, old[name]) != old[name]]
    return [f"Warning: the bits may differ from an unbroken run's, since {'; '.join(changed)}."] if changed else []


def _described(samples: Mapping[str, int], fingerprint: str | None) -> str:
    counts = f"{samples['train']:,} training and {samples['val']:,} validation samples"
    return f"{counts} with the fingerprint {fingerprint}" if fingerprint else counts
