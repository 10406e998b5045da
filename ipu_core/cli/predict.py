"""`ipu-core predict RUN FILES_OR_FOLDERS`"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.config.printing import printable
from ipu_core.runs.code import code_at, warning_of_changes
from ipu_core.workflows import exits
from ipu_core.workflows.reopen import reopen

from . import saved_runs as using

if TYPE_CHECKING:
    from ipu_core.inference.saved_model import Predictor

_LARGEST_BATCH = 64
_BATCH_PIXELS = 2**19
_OVERRIDE = re.compile(r"[+~]*[\w.]+=.*")


def predict(arguments: Sequence[str]) -> int:
    parser = using.new_parser("predict", "Classify image files with a run's model and its own preprocessing.")
    parser.add_argument("paths", nargs="+", metavar="FILE", help="an image file, or a folder of them at any depth")
    parser.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes (default: 3; all in JSON)")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    return using.execute(_predict, parser.parse_intermixed_args(arguments))


def _predict(options: argparse.Namespace, out: TextIO) -> int:
    using.refuse_overrides("predict", [each for each in options.paths if _is_override(each)])
    if options.top is not None and options.top < 1:
        raise InputError(f"--top must be 1 or more, not {options.top}.")
    opened = reopen(options.run, [], options.trust_code)

    from ipu_core.inference.saved_model import Predictor, load_weights

    code = exits.FINISHED

    def refuse(error: InputError) -> None:
        nonlocal code
        code = exits.refuse(error)

    weights, source = load_weights(opened.run, options.checkpoint)
    with importing_from(os.getcwd(), opened.config):
        with warning_of_changes(code_at(opened.run, source)):
            predictor = Predictor(opened.run, opened.config, weights)
        if predictor.inputs.channels not in (1, 3):
            raise InputError(f"Image files give 1 or 3 channels, but the model takes {predictor.inputs.channels}.")
        results = _results(predictor, options.paths, options.top or (None if options.json else 3), refuse)
        (_write_json if options.json else _write_lines)(results, out)
    return code


def _is_override(argument: str) -> bool:
    return bool(_OVERRIDE.fullmatch(argument)) and not os.path.lexists(argument)


def _results(
    predictor: Predictor, paths: Sequence[str], top: int | None, refuse: Callable[[InputError], None]
) -> Iterator[dict[str, Any]]:
    """One batch is in memory at a time."""
    import numpy as np

    inputs, images = predictor.inputs, _images(predictor, paths, refuse)
    size = min(max(_BATCH_PIXELS // inputs.image_size**2, 1), _LARGEST_BATCH)
    while batch := list(itertools.islice(images, size)):
        files, pixels = zip(*batch)
        for file, row in zip(files, predictor.probabilities(np.stack(pixels))):
            if np.isfinite(row).all():
                ranked = {inputs.classes[each]: float(row[each]) for each in np.argsort(-row, kind="stable")[:top]}
                yield {"file": file, "class": next(iter(ranked)), "probabilities": ranked}
            else:
                refuse(InputError(f"The model gives NaN for {printable(file)}."))


def _images(predictor: Predictor, paths: Sequence[str], refuse: Callable[[InputError], None]) -> Iterator[Any]:
    from ipu_core.data import image_files

    for path in paths:
        try:
            files = image_files([path])
        except InputError as error:
            refuse(error)
            continue
        for file in files:
            try:
                yield str(file), predictor.inputs.preprocessing.load(file)
            except InputError as error:
                refuse(error)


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
