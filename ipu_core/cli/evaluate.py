"""`ipu-core evaluate RUN [overrides]`"""

from __future__ import annotations

import argparse
import json
import math
from typing import Any, Iterator, Mapping, Sequence, TextIO

from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.runs.scores import TAKEN
from ipu_core.workflows import evaluate as evaluating

from .output import Output, add_output_arguments
from .saved_runs import new_parser, reserved_stdout

_PICTURE = "confusion.png"
_MOST_CLASSES_SHOWN = 100


def evaluate(arguments: Sequence[str]) -> int:
    parser = new_parser("evaluate", "Score a run's model again, or on other data, or in another precision.")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as data.root=DIR or precision=fp32")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--split", choices=evaluating.SPLITS, default="val", help="test takes the best checkpoint")
    add_output_arguments(parser, _PICTURE)
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        return _evaluate(options, out)


def _evaluate(options: argparse.Namespace, out: TextIO) -> int:
    opened = evaluating.reopen_to_evaluate(options.run, options.overrides, options.trust_code)
    Output(options, _PICTURE, numbered=True)  # Refuses before the work. The picture's name is known only after it.

    from ipu_core.runs.pictures import draw_scores

    split, caption = options.split, ""
    result, details = evaluating.evaluate(opened, options.checkpoint, split)
    loss = result.get(f"{split}_loss", 0.0)  # A LightningModule need not log one.
    result["picture"], is_finite = None, math.isfinite(loss)
    try:
        picture = draw_scores({**details, **result}, split=split) if is_finite else None
        if picture:
            path = Output(options, picture.name, numbered=True).write(picture.png)
            result["picture"], caption = str(path), picture.caption
        elif is_finite and options.output:
            print("Warning: nothing goes to --output, since this task's scores have no picture.")
    finally:  # A full disk need not cost the scores.
        print(_as_json(result) if options.json else "\n".join(_describe(result, split, caption)), file=out)
    if not is_finite:
        print(f"Error: the loss is {loss}, so the other scores mean nothing.")
    return outcome.FINISHED if is_finite else outcome.FAILED


def _as_json(result: Mapping[str, Any]) -> str:
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in result.items()}
    return json.dumps(finite, indent=2)


def _describe(result: Mapping[str, Any], split: str, caption: str) -> Iterator[str]:
    from ipu_core.inference.evaluate import agrees

    yield f"Weights: {printable(result['weights'])}"
    yield f"Data: {printable(result['data'])}, {result[f'{split}_samples']:,} samples"
    yield f"Computed in {result['compute']} on {result['device']}{', as IPU emulation' if result['emulated'] else ''}"
    if result["classes"]:
        yield from ("", *map(printable, _class_table(result["classes"])))
    yield ""
    for name in (name for name in result if name not in TAKEN and name != f"{split}_samples"):
        recorded = (result["recorded"] or {}).get(name)
        note = (
            ""
            if recorded is None
            else " (as recorded)"
            if agrees(result[name], recorded)
            else f" (recorded: {recorded:.6f})"
        )
        yield f"{printable(name)} {result[name]:.6f}{note}"
    if result["picture"]:
        yield f"{caption}: {printable(result['picture'])}"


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
