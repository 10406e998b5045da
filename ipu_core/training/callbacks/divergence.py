"""Noticing that the numbers have gone wrong."""

from __future__ import annotations

import logging
import math
from typing import Any, Mapping, Sequence

from ipu_core.interfaces import Callback

from ..loop import Loop

_WATCHED = ("activations", "gradients", "state", "operands")

_log = logging.getLogger(__name__)


class Diverged(Exception):
    pass


class Divergence(Callback):
    """Stops the run, with no checkpoint, at a loss that is not finite."""

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        loss = lines[-1]["train_loss"]
        if not math.isfinite(loss):
            loop.request_stop(Diverged(f"The training loss is {loss} at step {loop.step}."), save=False)

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        loss = scores.get("val_loss")
        if loss is not None and not math.isfinite(loss):
            loop.request_stop(Diverged(f"The validation loss is {loss} after step {loop.step}."), save=False)


class Saturation(Callback):
    """Counts the steps in which a narrow format overflowed, and warns of the first. An IPU's loss stays finite then."""

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        for line in (line for line in lines if "loss_scale" in line):
            before = loop.totals.rounding.get("saturated_steps", 0)
            saturated = [name for name in _WATCHED if line.get(f"{name}_saturated")]
            loop.totals.rounding = {"loss_scale": line["loss_scale"], "saturated_steps": before + bool(saturated)}
            if saturated and not before:
                remedy = "optimizer.lr" if {"activations", "operands"} & {*saturated} else "precision.loss_scale"
                _log.warning(
                    f"Warning: {' and '.join(saturated)} saturated at step {line['step']}: some values were too large "
                    "for their format, and were clipped. metrics.jsonl has each step's share. "
                    f"If it goes on, lower {remedy}, or find the layer with `ipu-core diagnose`."
                )
