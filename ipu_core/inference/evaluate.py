"""Scoring a saved run's weights, with the trainer that its config names."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any, Collection, Iterator

import torch

from ipu_core import backend
from ipu_core.assembly.components import build
from ipu_core.assembly.footprint import check_footprint
from ipu_core.config import Config, InputError
from ipu_core.config.checks import process_problems
from ipu_core.config.schema import TENSORFLOW, Ipu, Schedule
from ipu_core.config.steps import Steps
from ipu_core.interfaces import FloatingPointTrap
from ipu_core.runs import checkpoints
from ipu_core.runs.code import changed_files, code_at, warning_of_changes
from ipu_core.runs.confusion import class_results
from ipu_core.runs.saved import SavedRun

from .evaluation_data import scored_data
from .saved_model import load_weights

_MOST_THREADS = 1024
_MOST_PADDING = 2**16

_log = logging.getLogger(__name__)


def evaluate_run(
    run: SavedRun, original: Config, config: Config, typed: Collection[str], checkpoint: str | None
) -> dict[str, Any]:
    """What `evaluate --json` prints. `typed` names the groups and keys by which `config` differs from `original`."""
    weights, source = load_weights(run, checkpoint)
    code = code_at(run, source)
    with warning_of_changes(code), _threads(run.summary.get("threads")):
        device = backend.select(
            config.device, tensorflow=config.trainer.target == TENSORFLOW, is_strict=config.ipu.strict
        )
        data, is_own = scored_data(run, original, config, typed)
        data.fitted.update(run.summary.get("fitted", {}))
        if config.ipu != original.ipu:
            _check_layout(config.ipu, original.ipu, len(data.val))
        check_footprint(config, data, on_cpu=device.kind == "cpu", training=False)
        # A trainer wants to know how long it would train for, though there may be nothing to train on.
        steps = Steps(dataclasses.replace(config, schedule=Schedule("constant", 0, None)), config.ipu.combined_batch)
        try:
            scores = build(config.trainer, config, data, steps, weights=weights).evaluate()
        except FloatingPointTrap as error:
            raise InputError(f"precision.exceptions=true stopped the evaluation: {error}") from error
    labels, predictions = scores.pop("labels", None), scores.pop("predictions", None)
    scores = {name: value for name, value in scores.items() if name.startswith("val_")}
    recorded = _recorded_scores(run, source, scores) if is_own else None
    changed = changed_files(code)
    differs = any(not math.isclose(value, scores[name], rel_tol=1e-12) for name, value in (recorded or {}).items())
    if differs and not changed and all(name.startswith("data") for name in typed):
        _log.warning(
            "Warning: these are not exactly the recorded scores. The last digits depend on the device, the "
            "processor and the libraries' versions, which summary.json has."
        )
    return {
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


def _recorded_scores(run: SavedRun, source: Path, names: Collection[str]) -> dict[str, Any] | None:
    scores = run.summary
    if source.is_dir():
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
