"""Going on with a run from its last whole checkpoint."""

from __future__ import annotations

import dataclasses
import datetime
import json
import logging
import os
from pathlib import Path
from typing import Any, Mapping

import torch

from ipu_core import backend, processes
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import FOLDER
from ipu_core.config.parse import spell
from ipu_core.config.rules import TEXT, list_of, whole
from ipu_core.data.classes import as_seen
from ipu_core.numerics import rows
from ipu_core.processes.signals import signals
from ipu_core.runs import folder as files
from ipu_core.runs import outcome
from ipu_core.runs.checkpoints import Checkpoint, Checkpoints
from ipu_core.runs.code import describe_change, recorded_code

from .callbacks import early_stopping
from .run import Prepared, follow, misses_fit, prepare, train

_TRAINING_KEYS = ("epochs", "max_steps", "mixup_alpha", "optimizer.", "schedule.", "evaluation.", "early_stopping.")

_log = logging.getLogger(__name__)


def resume(
    path: Path,
    folder: files.RunFolder | None,
    summary: Mapping[str, Any],
    config: Config,
    resolved: Mapping[str, Any],
    changes: Mapping[str, list[Any]],
) -> int:
    """Returns the exit code. The folder is left as it was until nothing can refuse the resume.

    Every process reads the run at `path`, and only the first has it open as `folder`.
    """
    with signals.stopping_at_once():
        checkpoint, damaged = Checkpoints(path).latest()
        _check_start(checkpoint, [str(error) for error in damaged.values()], summary)
        progress = checkpoint.progress if checkpoint else None
        _check_monitor(changes, progress)
        threads = progress["runtime"].get("threads") if progress else None
        if threads and progress and _has_as_many_processes(progress):
            torch.set_num_threads(threads)
        config = _with_its_classes(_with_its_split(config, summary), summary) if checkpoint else config
        config = config if checkpoint else config.reopening(None)  # It starts anew, and may have saved nothing.
        code = recorded_code(progress or {})
        try:
            prepared = prepare(config, resolved, summary.get("overridden", ()), checkpoint)
        except InputError as error:
            raise InputError(*error.problems, *_missing_relative_paths(config), *describe_change(code)) from error
        if misses_fit(prepared):
            return outcome.REQUIREMENT_MISSED
        warnings = [f"Warning: {error} The one before it is used." for error in damaged.values()]
        edits = describe_change(code)
        warnings += [f"Warning: {each} From here on, it trains with the code as it is now." for each in edits]
        warnings += _check_surroundings(progress, prepared) if progress else []
        step = progress["step"] if progress else 0
        _check_nothing_is_ignored(changes, summary, _why_it_ends(progress, prepared) if progress else None)

    if progress and not progress.get("unscored") and _goes_past_a_stop(step, summary, changes):
        progress = {**progress, "stops_early": False}
    same_matmul = rows.as_recorded(progress["runtime"] if progress else {})
    if folder is None:
        with same_matmul:
            return follow(prepared, progress)
    for each in damaged:
        folder.checkpoints.set_aside(each)
    folder.checkpoints.clear_scratch()
    notes = [
        f"Resuming from {checkpoint.path.name}." if checkpoint else "There is no checkpoint, so the run starts anew."
    ]
    notes += [f"From here on {key}={spell(new)}, where it was {spell(old)}." for key, (old, new) in changes.items()]
    when = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    if edits:
        changes = {**changes, "code": [code.get("hash"), recorded_code(prepared.setting).get("hash")]}
    resumes = [*summary.get("resumes", ()), {"step": step, "time": when, "changes": dict(changes)}]
    if changes or checkpoint is None:
        # The summary first: after a kill between the two, the new config must not pass for a finished one.
        folder.write_summary({**summary, "status": "running", "exit_code": None, "resumes": resumes})
        folder.write_config(prepared.resolved)
    if checkpoint and summary.get("status") == "diverged":
        warnings.append(
            f"Warning: this run diverged, and {checkpoint.path.name} may already hold diverged weights. "
            "To go back further, move it out of the checkpoints folder."
        )
    with same_matmul:
        return train(prepared, folder, progress, {**summary, "resumes": resumes}, notes, warnings)


def _goes_past_a_stop(step: int, summary: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """A callback's stop is still to be made if a signal or a kill overtook it, unless the user has asked for more."""
    asked = [changes, *(each["changes"] for each in summary.get("resumes", ()) if each["step"] == step)]
    return summary.get("status") == "finished" or any(
        key.startswith((*_TRAINING_KEYS, "callbacks.", "code")) for each in asked for key in each
    )


def _has_as_many_processes(progress: Mapping[str, Any]) -> bool:
    return progress["runtime"].get("processes", 1) == processes.current().size


def _with_its_split(config: Config, summary: Mapping[str, Any]) -> Config:
    """`auto` may choose another by now, with other settings or another release."""
    split = summary.get("layers_per_ipu")
    if config.ipu.layers_per_ipu != "auto" or not list_of(whole(0), config.ipu.stages).accepts(split):
        return config
    return dataclasses.replace(config, ipu=dataclasses.replace(config.ipu, layers_per_ipu=split))  # type: ignore[arg-type]


def _with_its_classes(config: Config, summary: Mapping[str, Any]) -> Config:
    """An older release kept names apart that differ only in white space or invisible characters."""
    classes: Any = summary.get("classes")
    if config.data.target != FOLDER or not list_of(TEXT).accepts(classes):
        return config
    if all(name == as_seen(name) and "\\" not in name for name in classes):  # A control character is saved escaped.
        return config
    data = dataclasses.replace(config.data, arguments={**config.data.arguments, "classes": classes})
    return dataclasses.replace(config, data=data)


def _missing_relative_paths(config: Config) -> list[str]:
    root = config.data.arguments.get("root")
    path = os.path.expanduser(root) if isinstance(root, str) else None
    if path is None or os.path.isabs(path) or os.path.exists(path):
        return []
    return [f"data.root={root} is relative. Resume from the folder that the run was started in, or give data.root."]


def _why_it_ends(progress: Mapping[str, Any], prepared: Prepared) -> str | None:
    """None if there are steps left to run."""
    stopping, state = early_stopping.EarlyStopping(prepared.config.early_stopping), progress.get("callbacks", {})
    if early_stopping.NAME in state:
        stopping.load_state_dict(json.loads(state[early_stopping.NAME]))
    place = f"the run is at step {progress['step']:,}, where"
    if progress["step"] == prepared.steps.total:
        return f"{place} its {prepared.steps.limited_by} ends it. Raise that to go on."
    if stopping.has_run_out and progress["scored_step"] == progress["step"]:
        return f"{place} early stopping ends it. To go on, set early_stopping.patience above {stopping.waited}."
    return None


def _check_nothing_is_ignored(changes: Mapping[str, Any], summary: Mapping[str, Any], ending: str | None) -> None:
    """With no step left, config.yaml would credit the scores to settings that never ran."""
    ending_here = () if summary.get("status") == "finished" else ("epochs", "max_steps")
    idle = [key for key in changes if key.startswith(_TRAINING_KEYS) and key not in ending_here]
    if ending and idle:
        raise InputError(f"{', '.join(idle)} would have no effect: {ending}")


def _check_monitor(changes: Mapping[str, Any], progress: Mapping[str, Any] | None) -> None:
    """Until an evaluation has been ranked, a misspelt name can be put right."""
    changed = [key for key in changes if key.startswith("monitor")]
    if changed and progress and progress["scored_step"]:
        raise InputError(
            f"{' and '.join(changed)} cannot change after the first evaluation, since checkpoints have been kept or "
            "removed by that score. To start a new run from this one's weights, train with weights_from=RUN."
        )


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
    before, after = (
        ({name: each["samples"][name] for name in ("train", "val")}, (each.get("data") or {}).get("fingerprint"))
        for each in (progress, now)
    )
    if before[0] != after[0] or before[1] not in (None, after[1]):  # A user's data once had no fingerprint.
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
    with rows.as_recorded(progress["runtime"]):
        matmul = rows.recorded_matmul(progress["runtime"])
        if matmul and matmul != backend.matmul():
            changed.append(f"the matmul was {matmul}, and is {backend.matmul()}")
    if not _has_as_many_processes(progress):
        changed.append(
            f"the number of processes was {progress['runtime'].get('processes', 1)}, and is {now['processes']}"
        )
    elif not processes.is_arranged_as(progress["runtime"]):
        was, count = progress["runtime"].get("stage_processes", 1), prepared.config.ipu.stage_processes
        changed.append(f"ipu.stage_processes was {was}, and is {count}")
    return [f"Warning: the bits may differ from an unbroken run's, since {'; '.join(changed)}."] if changed else []


def _described(samples: Mapping[str, Any], fingerprint: str | None) -> str:
    train = "a stream of" if samples["train"] is None else f"{samples['train']:,}"
    counts = f"{train} training and {samples['val']:,} validation samples"
    return f"{counts} with the fingerprint {fingerprint}" if fingerprint else counts
