"""`ipu-core predict RUN FILES_OR_FOLDERS`"""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Any, Iterable, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.workflows import exits
from ipu_core.workflows.reopen import reopen

from .saved_runs import new_parser, refuse_overrides, reserved_stdout

_OVERRIDE = re.compile(r"[+~]*[\w.]+=.*")


def predict(arguments: Sequence[str]) -> int:
    parser = new_parser("predict", "Classify image files with a run's model and its own preprocessing.")
    parser.add_argument("paths", nargs="+", metavar="FILE", help="an image file, or a folder of them at any depth")
    parser.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes (default: 3; all in JSON)")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        return _predict(options, out)


def _predict(options: argparse.Namespace, out: TextIO) -> int:
    refuse_overrides("predict", [each for each in options.paths if _is_override(each)])
    opened = reopen(options.run, [], options.trust_code)

    from ipu_core.workflows.predict import predicting

    code = outcome.FINISHED

    def refuse(error: InputError) -> None:
        nonlocal code
        code = exits.show_error(error)

    top = 3 if options.top is None and not options.json else options.top
    with predicting(opened, options.checkpoint, options.paths, top, refuse) as results:
        (_write_json if options.json else _write_lines)(results, out)
    return code


def _is_override(argument: str) -> bool:
    return bool(_OVERRIDE.fullmatch(argument)) and not os.path.lexists(argument)


def _write_json(results: Iterable[dict[str, Any]], out: TextIO) -> None:
    out.write("[")
    try:
        for number, result in enumerate(results):
            out.write(f"{',' if number else ''}\n{json.dumps(result)}")
    finally:
        out.write("\n]\n")


def _write_lines(results: Iterable[dict[str, Any]], out: TextIO) -> None:
    for result in results:
        ranked = (f"{printable(name)}\t{share:.4f}" for name, share in result["probabilities"].items())
        print(printable(result["file"]), *ranked, sep="\t", file=out)
