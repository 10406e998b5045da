"""`ipu-core export RUN`"""

from __future__ import annotations

import argparse
from typing import Sequence, TextIO

from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.workflows.reopen import reopen

from .output import Output, add_output_arguments
from .saved_runs import new_parser, refuse_overrides, reserved_stdout

_FILE = "model.onnx"


def export(arguments: Sequence[str]) -> int:
    parser = new_parser("export", "Write a run's model as ONNX, with how it prepares its inputs and its class names.")
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)  # To say why they are refused.
    add_output_arguments(parser, _FILE)
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        return _export(options, out)


def _export(options: argparse.Namespace, out: TextIO) -> int:
    refuse_overrides("export", options.overrides)
    opened = reopen(options.run, [], options.trust_code)
    output = Output(options, _FILE)

    from ipu_core.inference import onnx_export
    from ipu_core.inference.saved_model import Predictor
    from ipu_core.workflows.predict import using_weights

    onnx_export.check_installed()
    with using_weights(opened, options.checkpoint) as (weights, source):
        predictor = Predictor(opened.run, opened.config, weights)
        content = onnx_export.to_onnx(predictor)
        difference = onnx_export.check_with_onnxruntime(content, predictor)
        signature = onnx_export.describe(predictor)
    path = output.write(content)
    lines = [
        f"Weights: {printable(source)}",
        *signature,
        *([] if difference is None else [f"onnxruntime agrees with the model to {difference:.1g}"]),
        f"Wrote {printable(path)} ({len(content) / 1e6:.2f} MB)",
    ]
    print(*lines, sep="\n", file=out)
    return outcome.FINISHED
