"""Loading a saved run's model, and predicting with it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from torch import Tensor

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.inference.inputs import Inputs, OnError, Request
from ipu_core.inference.predict import predict
from ipu_core.inference.saved_model import Predictor, load_weights
from ipu_core.runs.code import code_at, warning_of_changes

from .reopen import Reopened


class Predictions(NamedTuple):
    results: Iterator[dict[str, Any]]
    inputs: Inputs


@contextlib.contextmanager
def using_weights(opened: Reopened, checkpoint: str | None) -> Iterator[tuple[Mapping[str, Tensor], Path]]:
    """Give the weights and their source, with the user's modules importable. Warns if those have changed."""
    weights, source = load_weights(opened.run, checkpoint)
    with importing_from(os.getcwd(), opened.config), warning_of_changes(code_at(opened.run, source)):
        yield weights, source


@contextlib.contextmanager
def predicting(opened: Reopened, checkpoint: str | None, request: Request, on_error: OnError) -> Iterator[Predictions]:
    """Take the results inside the block. A file or row that cannot be used goes to `on_error` instead."""
    if request.top is not None and request.top < 1:
        raise InputError(f"--top must be 1 or more, not {request.top}.")
    if request.decimal not in (None, "point", "comma"):
        raise InputError(f"--decimal must be point or comma, not {request.decimal}.")
    with using_weights(opened, checkpoint) as (weights, _):
        predictor = Predictor(opened.run, opened.config, weights)
        yield Predictions(predict(predictor, request, on_error), predictor.inputs)
