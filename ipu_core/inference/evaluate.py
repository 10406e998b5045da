"""Scoring a saved run's weights, with the trainer that its config names."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any, Collection, Iterator, NamedTuple

import torch

from ipu_core import backend
from ipu_core.assembly.components import build, target_kind
from ipu_core.assembly.footprint import check_footprint
from ipu_core.config import Config, InputError
from ipu_core.config.process_checks import process_problems
from ipu_core.config.schema import TENSORFLOW, Ipu
from ipu_core.config.steps import Steps
from ipu_core.interfaces import FloatingPointTrap
from ipu_core.numerics import rows
from ipu_core.runs import checkpoints
from ipu_core.runs.code import changed_files, code_at, warning_of_changes
from ipu_core.runs.confusion import class_results
from ipu_core.runs.saved import SavedRun
from ipu_core.runs.scores import numbers_among

from .inputs import Inputs, ScoredData, with_fitted
from .kinds import inputs_of
from .saved_model import load_weights

_MOST_THREADS = 1024
_MOST_PADDING = 2**16
_ONLY_HOW_IT_IS_READ = {"workers", "full_check"}
_NO_REQUIREMENTS: dict[str, Any] = {"min_val_accuracy": None, "max_val_loss": None, "min": None, "max": None}

_log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    result: dict[str, Any]  # What `evaluate --json` prints.
    details: dict[str, Any]  # What else its picture needs.


def evaluate_run(
    run: SavedRun, original: Config, config: Config, typed: Collection[str], checkpoint: str | None, split: str
) -> Evaluation:
    """`typed` names the groups and keys by which `config` differs from `original`."""
    if split == "test" and checkpoint is None and checkpoints.Checkpoints(run.path).best():
        checkpoint = "best"  # As the run itself scored it.
    weights, source = load_weights(run, checkpoint)
    code = code_at(run, source)
    config = dataclasses.replace(config, require=dataclasses.replace(config.require, **_NO_REQUIREMENTS), monitor=None)
    with warning_of_changes(code), _threads(run.summary.get("threads")), rows.as_recorded(run.summary):
        device = backend.select(
            config.device, tensorflow=config.trainer.target == TENSORFLOW, is_strict=config.ipu.strict
        )
        data, is_own = _scored_data(inputs_of(run, original), config, typed, split)
        if config.ipu != original.ipu:
            _check_layout(config.ipu, original.ipu, len(getattr(data, split)))
        check_footprint(config, data, on_cpu=device.kind == "cpu", training=False)
        # A trainer wants to know how long it would train for, though there may be nothing to train on.
        schedule = dataclasses.replace(config.schedule, warmup_steps=0, total_steps=None)
        steps = Steps(dataclasses.replace(config, schedule=schedule), config.ipu.combined_batch)
        try:
            details = build(config.trainer, config, data, steps, weights=weights).evaluate(split)
        except FloatingPointTrap as error:
            raise InputError(f"precision.exceptions=true stopped the evaluation: {error}") from error
    scores = {name: details.pop(name) for name in list(details) if name.startswith(f"{split}_")}
    scores.update(numbers_among(details) if split == "val" else {})
    if len(scores) == 1:
        raise InputError(f"The run's model gives no scores on the {split} split.")
    labels, predictions = details.pop("labels", None), details.pop("predictions", None)
    recorded = _recorded_scores(run, source, scores, split) if is_own else None
    changed = changed_files(code)
    differs = not all(agrees(scores[name], value) for name, value in (recorded or {}).items())
    if differs and not changed and all(name.startswith("data") for name in typed):
        _log.warning(
            "Warning: these are not exactly the recorded scores. The last digits depend on the device, the "
            "processor and the libraries' versions, which summary.json has."
        )
    result = {
        "run": str(run.path),
        "weights": str(source),
        "data": data.source,
        "device": device.kind,
        "emulated": device.emulated,
        "compute": config.precision.compute,
        **scores,
        "recorded": recorded,
        "changed_files": changed,
        "classes": None if labels is None else class_results(data.classes, labels, predictions),
    }
    return Evaluation(result, details)


def agrees(score: float, recorded: float) -> bool:
    """To float32's precision, in which an earlier release worked out each sample's loss."""
    return math.isclose(score, recorded, rel_tol=5e-7, abs_tol=5e-7)


def _scored_data(inputs: Inputs, config: Config, typed: Collection[str], split: str) -> ScoredData:
    learnt, asked = inputs.run.summary.get("target_kind"), target_kind(config)
    if learnt and asked not in (None, learnt):
        raise InputError(f"The model learnt {inputs.config.task.target}, and {config.task.target} has other targets.")
    keys = {name[len("data.") :] for name in typed if name.startswith("data.")}
    is_chosen = "data" in typed or bool(keys - _ONLY_HOW_IT_IS_READ)
    if "data" in typed:  # What an option sets counts as typed.
        keys |= {name for name, value in config.data.arguments.items() if value and name != "sequence_length"}
    data, is_own = inputs.scored(config, keys, is_chosen, split)
    if getattr(data, split) is None:
        raise InputError(f"{data.source} has no {split} split. Leave out --split to score what it has.")
    if not len(getattr(data, split)):
        advice = " Add --split test." if split == "val" and data.test is not None else ""
        raise InputError(f"{data.source} has no samples in its {split} split.{advice}")
    return ScoredData(with_fitted(data, inputs.run), is_own)


def _check_layout(ipu: Ipu, original: Ipu, samples: int) -> None:
    """The last call is padded to its full size, so a huge one would only take time and memory."""
    problems = list(process_problems(ipu, 1)) if ipu.ipus > original.ipus else []
    size, before = (each.micro_batch * each.replicas * each.evaluation_iterations for each in (ipu, original))
    if size > max(before, samples + _MOST_PADDING):
        problems.append(
            f"One call would take {size:,} samples, but there are only {samples:,}, and the limit on padding is "
            f"{_MOST_PADDING:,}. Lower ipu.micro_batch, ipu.gradient_accumulation or ipu.replicas."
        )
    if problems:
        raise InputError(*problems)


def _recorded_scores(run: SavedRun, source: Path, names: Collection[str], split: str) -> dict[str, Any] | None:
    """Without those that the run did not record, or recorded as undefined."""
    scores = run.summary
    if split == "test":
        scores = scores if source.name == scores.get("best_checkpoint") else {}
    elif source.is_dir():
        progress = json.loads((source / checkpoints.PROGRESS).read_bytes())
        scores = progress["scores"] if progress["scored_step"] == progress["step"] else {}
    return {name: scores[name] for name in names if isinstance(scores.get(name), (int, float))} or None


@contextlib.contextmanager
def _threads(count: Any) -> Iterator[None]:
    """Float32 sums depend on how many there are."""
    before = torch.get_num_threads()
    if type(count) is int and 0 < count <= _MOST_THREADS:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
