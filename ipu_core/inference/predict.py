"""A saved model's answer for each of a user's samples."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import numpy as np

from ipu_core.config import InputError

from .inputs import Batch, OnError, Request
from .saved_model import PROBABILITIES, Predictor


def predict(predictor: Predictor, request: Request, on_error: OnError) -> Iterator[dict[str, Any]]:
    """Refuses the request now, and reads its samples only as the results are taken."""
    inputs = predictor.inputs
    for name, value in request._asdict().items():
        if value is not None and name not in ("paths", "top", *inputs.options):
            raise InputError(f"--{name.replace('_', '-')} does not apply to a run on {inputs.noun}.")
    if request.top is not None and not _has_probabilities(_example_answer(predictor)):
        raise InputError("--top keeps the likeliest classes, but this run's task gives no probabilities.")
    return _results(predictor, inputs.read(request, on_error), request.top, on_error)


def _results(
    predictor: Predictor, batches: Iterable[Batch], top: int | None, on_error: OnError
) -> Iterator[dict[str, Any]]:
    for batch in batches:
        predictions = predictor.predictions(batch.arrays)
        is_finite = np.isfinite(predictions.reshape(len(predictions), -1)).all(axis=1)
        answers = iter(predictor.task.decode(predictions[is_finite]) if is_finite.any() else ())
        for row, key in enumerate(batch.keys):
            if is_finite[row]:
                answer = batch.finish(row, next(answers)) if batch.finish else next(answers)
                yield {**key, **_ranked(answer, top), **key}
            else:
                on_error(InputError(f"The model gives NaN for {batch.place(row)}."))


def _example_answer(predictor: Predictor) -> dict[str, Any]:
    return predictor.task.decode(predictor.predictions(predictor.inputs.noise(1)))[0]


def _has_probabilities(answer: dict[str, Any]) -> bool:
    return isinstance(answer.get(PROBABILITIES), dict)


def _ranked(answer: dict[str, Any], top: int | None) -> dict[str, Any]:
    if not _has_probabilities(answer):
        return answer
    return {**answer, PROBABILITIES: dict(sorted(answer[PROBABILITIES].items(), key=lambda each: -each[1])[:top])}
