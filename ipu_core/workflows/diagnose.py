"""Diagnosing a saved run, and which overrides that may take."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.runs.checkpoints import Checkpoints

from .reopen import Reopened, reopen

if TYPE_CHECKING:
    from ipu_core.diagnosis.findings import Diagnosis

MOST_BATCHES = 256
_OTHER_KEYS = ("ipu.micro_batch", "data.root", "data.csv", "data.val_csv", "data.val_file", "data.test_file")
# The replay is always PopTorch's emulation on the CPU.
_ON_THE_CPU = ("device=cpu", "ipu.strict=false")


def reopen_to_diagnose(path: Path, overrides: Sequence[str], trust_code: bool) -> Reopened:
    opened = reopen(path, [*overrides, *_ON_THE_CPU], trust_code)
    refused = [key for key in map(_key, overrides) if key.partition(".")[0] != "precision" and key not in _OTHER_KEYS]
    if refused:
        raise InputError(
            f"diagnose cannot change {', '.join(refused)}. It takes precision and its keys, ipu.micro_batch, and "
            "where the data is, such as data.root."
        )
    return opened


def diagnose(opened: Reopened, checkpoint: str | None, batches: int, tolerance: float | None) -> Diagnosis:
    """Without a `checkpoint`: the final weights, or else the last checkpoint's, or else the first weights."""
    if not 1 <= batches <= MOST_BATCHES:
        raise InputError(f"--batches must be from 1 to {MOST_BATCHES}, not {batches}.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance must be a number above 0, such as 0.1, not {tolerance}.")
    from ipu_core.diagnosis import findings

    from .predict import using_weights

    run, is_finished = opened.run, opened.run.summary.get("status") == "finished"
    if checkpoint is None and not is_finished and Checkpoints(run.path).paths():
        checkpoint = "last"
    with contextlib.ExitStack() as stack:
        saved = None
        if checkpoint or is_finished:
            saved = stack.enter_context(using_weights(opened, checkpoint))
        else:
            stack.enter_context(importing_from(os.getcwd(), opened.config))
        return findings.diagnose(run, opened.config, saved, batches, tolerance)


def precision_overrides(typed: Sequence[str], result: Mapping[str, Any]) -> list[str]:
    """Those of the typed overrides that choose a precision, and that the advice does not replace."""
    advised = set(map(_key, result["overrides"]))
    return [each for each in typed if _key(each).partition(".")[0] == "precision" and _key(each) not in advised]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")
