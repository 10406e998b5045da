"""The keys of each of our own tasks."""

from __future__ import annotations

import re
from typing import Any, Mapping

from .rules import BELOW_ONE, NOT_NEGATIVE, NULL, Rule, list_of, map_of, number, one_of

CLASSIFICATION = "ipu_core.trainers.Classifier"

# These take only plain values, and load and download nothing, so a run that names them needs no trust.
_PLAIN_METRIC = re.compile(r"torchmetrics(\.classification|\.regression)?\.[A-Z]\w*")
_CLASS = Rule("a _target_ with its arguments", lambda x: isinstance(x, dict) and isinstance(x.get("_target_"), str))
METRICS = (map_of(_CLASS | NULL, is_key=lambda name: isinstance(name, str)) | list_of(_CLASS) | NULL).absent_means(None)
_WEIGHTS = one_of("balanced") | list_of(NOT_NEGATIVE) | map_of(NOT_NEGATIVE, "class names") | NULL

TASK_TARGETS: dict[str, dict[str, Rule]] = {
    CLASSIFICATION: {
        "class_weights": _WEIGHTS.absent_means(None),
        "label_smoothing": (BELOW_ONE | NULL).absent_means(None),
        "metrics": METRICS,
    },
    "ipu_core.tasks.Multilabel": {"threshold": number("above 0 and below 1", lambda x: 0 < x < 1), "metrics": METRICS},
    "ipu_core.tasks.Regression": {"loss": one_of("mse", "l1", "huber"), "metrics": METRICS},
    "ipu_core.tasks.LanguageModel": {},
    "ipu_core.tasks.MaskedLanguageModel": {"mask_share": number("above 0, up to 1", lambda x: 0 < x <= 1)},
    "ipu_core.tasks.TokenClassifier": {},
}


def without_unset_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """`task._target_=...` alone leaves the default task's keys in the config. A user's task does not take them."""
    inherited = TASK_TARGETS[CLASSIFICATION]
    if not set(inherited) <= set(arguments):
        return arguments
    return {name: value for name, value in arguments.items() if name not in inherited or value is not None}


def named_metrics(setting: Any) -> dict[str, dict[str, Any]]:
    """`task.metrics` as a map. In a list, each is named after its class."""
    if isinstance(setting, Mapping):
        return {name: values for name, values in setting.items() if values is not None}
    named: dict[str, dict[str, Any]] = {}
    for values in setting or ():
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", values["_target_"].rpartition(".")[2]).lower()
        named[f"{name}_{len(named)}" if name in named else name] = values
    return named


def is_plain_metric(target: str, arguments: Mapping[str, Any]) -> bool:
    return bool(_PLAIN_METRIC.fullmatch(target)) and "_target_" not in repr(arguments)
