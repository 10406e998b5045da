"""How a run ended: its exit code, and what the user is told."""

from __future__ import annotations

import logging
import math
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_core import objects
from ipu_core.config import Config
from ipu_core.config.schema import Require
from ipu_core.formats import beyond_poptorch

from .progress import throughput
from .saved import foreign_targets
from .scores import other_scores

FINISHED = 0
FAILED = 1
BAD_INPUT = 2
REQUIREMENT_MISSED = 3
SIGNALLED = 128

_log = logging.getLogger(__name__)


def missed_fit(require: Require, verdict: str | None, breaches: Sequence[str] = ()) -> list[str]:
    """`breaches` has what the SDK would refuse in the model."""
    reasons = [f"an IPU cannot run the model. {each.rstrip('.')}" for each in breaches]
    if verdict not in ("fits", "tight"):
        reasons.append(
            f"the verdict is {verdict}" if verdict else "the run has no verdict, as its model could not be analysed"
        )
    return [f"require.fits=true, but {each}" for each in reasons if require.fits]


def missed_requirements(require: Require, summary: Mapping[str, Any]) -> list[str]:
    missed = missed_fit(require, summary.get("verdict"))
    for key, score, limit, is_lower in require.bounds:
        value = summary.get(score)
        if not isinstance(value, (int, float)) or math.isnan(value):
            missed.append(f"{key}={limit}, but the run has no {score}")
        elif value < limit if is_lower else value > limit:
            missed.append(f"{score} {value:.6g} is {'below' if is_lower else 'above'} {key}={limit}")
    return missed


def finished_code(require: Require, summary: Mapping[str, Any]) -> int:
    """The exit code of a run that finished. It says which requirements were missed."""
    missed = missed_requirements(require, summary)
    for each in missed:
        _log.error(f"Requirement not met: {each}.")
    return REQUIREMENT_MISSED if missed else FINISHED


def resume_command(path: Path, config: Config) -> str:
    given = [f"{name}=..." for name in objects.GROUPS if getattr(config, name).target == objects.target(name)]
    if given:
        return f"ipu_core.load({str(path)!r}, {', '.join(given)}).resume()"
    return _command("resume", path, config)


def _command(name: str, path: Path, config: Config) -> str:
    script = Path(sys.executable).with_name("ipu-core")
    if shutil.which(script.name) == str(script):
        command = [script.name]
    else:
        command = [str(script)] if script.exists() else [sys.executable, "-m", "ipu_core"]
    return shlex.join([*command, name, str(path), *(["--trust-code"] if foreign_targets(config) else [])])


def _scores(summary: Mapping[str, Any], split: str) -> str:
    count = f"{split}_samples"
    listed = _listed(summary, [name for name in sorted(summary) if name.startswith(f"{split}_") and name != count])
    if split == "val" and not summary[count] and not listed:
        return f"{_listed(summary, ['train_loss'])}, with no validation"
    return f"{listed or 'no scores'}{f' over {summary[count]:,} samples' if summary[count] else ''}"


def _listed(summary: Mapping[str, Any], names: Sequence[str]) -> str:
    scores = [f"{name} {summary[name]:.4f}" for name in names if summary[name] is not None]
    return " and ".join(filter(None, [", ".join(scores[:-1]), *scores[-1:]]))


def _results(summary: Mapping[str, Any], config: Config) -> list[str]:
    where = f"{summary['device']}{', as IPU emulation' if summary['emulated'] else ''}"
    verb = "Stopped early, after" if summary.get("stopped_early") else "Finished"
    lines = [f"{verb} {summary['steps']:,} steps on {where}: {_scores(summary, 'val')}"]
    others, monitor = _listed(summary, other_scores(summary)), summary.get("monitor")
    lines += [f"Also logged: {others}"] if others else []
    by = f" by {monitor['score']}" if monitor and (config.monitor or summary.get("stopped_early")) else ""
    is_ranked = monitor or summary["best_checkpoint"] != summary["last_checkpoint"]
    best = f"The {'best' if is_ranked else 'last'} checkpoint{by}"
    if "test_samples" in summary:
        return [*lines, f"{best}, {summary['best_checkpoint']}: {_scores(summary, 'test')}"]
    advice = "evaluate, predict and export use it with --checkpoint best, and otherwise the last weights"
    return [*lines, f"{best} is {summary['best_checkpoint']}. {advice}"] if by else lines


def report(summary: Mapping[str, Any], path: Path, config: Config) -> None:
    status = summary["status"]
    if status == "finished":
        results = "\n".join(_results(summary, config))
        _log.info(
            f"{results}\n"
            f"Trained for {summary['train_seconds']:.1f} s at {throughput(summary['samples_per_second'])}, "
            f"and compiled for {summary['compile_seconds']:.1f} s\n"
            f"Global batch {summary['global_batch']:,}, device iterations {summary['device_iterations']}, "
            f"{summary['total_seconds']:.1f} s in all"
        )
        if summary.get("saturated_steps"):
            _log.warning(
                f"Warning: values saturated in {summary['saturated_steps']:,} of the steps: they were too large for "
                "their format, and were clipped."
            )
    else:
        advice = " Try a lower optimizer.lr, or a warm-up." if status == "diverged" else ""
        _log.error(f"The run ended as {status}. {summary['error']}{advice}")
    precision = config.precision
    is_rounded = precision.compute != "float32" or precision.layers or beyond_poptorch(precision)
    went_wrong = status == "diverged" or (status == "finished" and summary.get("saturated_steps"))
    has_objects = any(getattr(config, name).target == objects.target(name) for name in objects.GROUPS)
    if is_rounded and went_wrong and not has_objects:  # A command cannot be given what Python gave.
        _log.warning(f"To find the layers that need more bits: {_command('diagnose', path, config)}")
    last = summary.get("last_checkpoint")
    if status == "interrupted" or (status == "failed" and last):
        _log.info(f"To go on from {last or 'the start'}: {resume_command(path, config)}")
    _log.info(f"Run folder: {path}")
