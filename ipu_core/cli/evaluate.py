"""`ipu-core evaluate RUN [overrides]`"""

from __future__ import annotations

import argparse
import json
import math
import os
from typing import Any, Iterator, Mapping, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.config.data_keys import DATA_TARGETS, PREPROCESSING, SYNTHETIC
from ipu_core.config.printing import printable
from ipu_core.workflows import exits
from ipu_core.workflows.reopen import Reopened, reopen

from . import saved_runs as using
from .output import Output, add_output_arguments

_PICTURE = "confusion.png"
_MOST_CLASSES_SHOWN = 100

# What can change a score, or how it is reached. Of `data`, `task` and `trainer`, that is any key not refused below.
_OPEN_GROUPS = ("data", "task", "trainer", "device")
_IPU_KEYS = "micro_batch gradient_accumulation replicas stages layers_per_ipu memory_proportion executable_cache"
_SCORING_KEYS = {
    "ipu",
    "precision",
    *(f"ipu.{name}" for name in _IPU_KEYS.split()),
    *(f"precision.{name}" for name in ("compute", "weights", "partials", "exceptions")),
}
_TRAINING_DATA_KEYS = ("train_samples", "random_crop", "flip", "auto_augment")
# These concern only training, but the run's values could clash with another layout or precision.
_NEUTRAL = {"accumulators": "auto", "momentum": "float32", "stochastic_rounding": "false", "loss_scale": "1"}


def evaluate(arguments: Sequence[str]) -> int:
    parser = using.new_parser("evaluate", "Score a run's model again, or on other data, or in another precision.")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as data.root=DIR or precision=fp32")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_output_arguments(parser, _PICTURE)
    return using.execute(_evaluate, parser.parse_intermixed_args(arguments))


def _evaluate(options: argparse.Namespace, out: TextIO) -> int:
    opened = _reopen(options)
    output = Output(options, _PICTURE, numbered=True)

    from ipu_core.inference.evaluate import evaluate_run
    from ipu_core.runs.confusion import draw_confusion

    with importing_from(os.getcwd(), opened.config):
        result = evaluate_run(opened.run, opened.original, opened.config, opened.typed, options.checkpoint)
    is_finite = math.isfinite(result["val_loss"])
    result["picture"] = None
    try:
        if result["classes"] and is_finite:
            title = f"Accuracy {result['val_accuracy']:.2%} over {result['val_samples']:,} samples"
            result["picture"] = str(output.write(draw_confusion(result["classes"], title)))
        elif is_finite and options.output:
            print("Warning: nothing goes to --output, since only task=classification has a confusion matrix.")
    finally:  # A full disk need not cost the scores.
        print(_as_json(result) if options.json else "\n".join(_describe(result)), file=out)
    if not is_finite:
        print(f"Error: the loss is {result['val_loss']}, so the other scores mean nothing.")
    return exits.FINISHED if is_finite else exits.FAILED


def _reopen(options: argparse.Namespace) -> Reopened:
    names = [each.partition("=")[0].lstrip("+~") for each in options.overrides]
    relaid = any(name.partition(".")[0] in ("ipu", "precision") for name in names)
    neutral = [f"precision.{name}={value}" for name, value in _NEUTRAL.items() if relaid]
    opened = reopen(options.run, [*options.overrides, *neutral], options.trust_code)
    problems = [f"{name} {reason}" for name in names for reason in _objections(name, opened.config.data.target)]
    if problems:
        raise InputError(*problems)
    return opened._replace(typed=set(names))


def _objections(name: str, data_target: str) -> Iterator[str]:
    group, _, key = name.partition(".")
    if group == "model":
        yield "cannot be changed: the weights belong to the run's own model."
    elif group == "data" and data_target in DATA_TARGETS:
        if key in (*PREPROCESSING, "mean", "std"):
            yield "cannot be changed: the model gets its images as it did in the run."
        elif key == "classes" and data_target != SYNTHETIC:
            yield "cannot be changed: the classes are the run's, and are matched by name."
        elif key in _TRAINING_DATA_KEYS:
            yield "concerns only training, and cannot change an evaluation."
    elif group not in _OPEN_GROUPS and name not in _SCORING_KEYS:
        yield "concerns only training, and cannot change an evaluation."


def _as_json(result: Mapping[str, Any]) -> str:
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in result.items()}
    return json.dumps(finite, indent=2)


def _describe(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"Weights: {printable(result['weights'])}"
    yield f"Data: {printable(result['data'])}, {result['val_samples']:,} samples"
    yield f"Computed in {result['compute']} on {result['device']}{', as IPU emulation' if result['emulated'] else ''}"
    if result["classes"]:
        yield from ("", *map(printable, _class_table(result["classes"])))
    yield ""
    for name in (name for name in result if name.startswith("val_") and name != "val_samples"):
        recorded = (result["recorded"] or {}).get(name)
        note = (
            "" if recorded is None else " (as recorded)" if recorded == result[name] else f" (recorded: {recorded:.6f})"
        )
        yield f"{printable(name)} {result[name]:.6f}{note}"
    if result["picture"]:
        yield f"Confusion matrix: {printable(result['picture'])}"


def _class_table(classes: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [(number, each) for number, each in enumerate(classes) if each["samples"]]
    if len(rows) > _MOST_CLASSES_SHOWN:
        yield f"The worst {_MOST_CLASSES_SHOWN} of {len(rows):,} classes. --json has all."
        rows = sorted(rows, key=lambda row: row[1]["accuracy"])[:_MOST_CLASSES_SHOWN]
    width = min(40, max(len("class"), *(len(each["class"]) for _, each in rows)))
    yield f"{'#':>4}  {'class':<{width}}  samples  accuracy  most often taken for"
    for number, each in rows:
        mistakes = (f"{name} ({count:,})" for name, count in each["predicted"].items() if name != each["class"])
        cells = f"{each['class']:<{width}}  {each['samples']:>7,}  {each['accuracy']:>8.4f}  {next(mistakes, '')}"
        yield f"{number:>4}  {cells}".rstrip()
