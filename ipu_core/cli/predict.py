"""`ipu-core predict RUN FILES_OR_FOLDERS`"""

from __future__ import annotations

import argparse
import os
import re
from typing import Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.runs import outcome
from ipu_core.workflows import exits
from ipu_core.workflows.reopen import reopen

from .predictions import write_csv, write_json, write_lines
from .saved_runs import new_parser, refuse_overrides, reserved_stdout

_OVERRIDE = re.compile(r"[+~]*[\w.]+=.*")


def predict(arguments: Sequence[str]) -> int:
    parser = new_parser(
        "predict", "Give a run's answers for images, a table or texts, prepared as the run prepared its own."
    )
    parser.add_argument(
        "paths", nargs="*", metavar="FILE", help="a table, a text on each line, an image, or a folder of images"
    )
    parser.add_argument("--text", action="append", help="a text, instead of a file (repeat it for several)")
    parser.add_argument(
        "--text-pair", action="append", metavar="TEXT", help="its second text, if the model reads pairs"
    )
    parser.add_argument(
        "--top", type=int, metavar="K", help="give the K likeliest classes (default: 3; all in JSON and CSV)"
    )
    parser.add_argument("--decimal", metavar="MARK", help="point or comma, for a table that does not show which")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    options = parser.parse_intermixed_args(arguments)
    if not options.paths and options.text is None:
        parser.error("the following arguments are required: FILE, or --text")
    with reserved_stdout() as out:
        return _predict(options, out)


def _predict(options: argparse.Namespace, out: TextIO) -> int:
    refuse_overrides("predict", [each for each in options.paths if _is_override(each)])
    opened = reopen(options.run, [], options.trust_code)

    from ipu_core.inference.inputs import Request
    from ipu_core.workflows.predict import predicting

    code = outcome.FINISHED

    def refuse(error: InputError) -> None:
        nonlocal code
        code = exits.show_error(error)

    request = Request(options.paths, options.top, options.decimal, options.text, options.text_pair)
    with predicting(opened, options.checkpoint, request, refuse) as (results, inputs):
        if options.json:
            write_json(results, out)
        elif inputs.writes_csv and options.paths:
            write_csv(results, out, options.top, inputs.data.classes)
        else:
            write_lines(results, out, options.top)
    return code


def _is_override(argument: str) -> bool:
    return bool(_OVERRIDE.fullmatch(argument)) and not os.path.lexists(argument)
