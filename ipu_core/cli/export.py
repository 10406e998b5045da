"""`ipu-core export RUN`"""

from __future__ import annotations

import argparse
from typing import Sequence

from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.workflows.reopen import Reopened, reopen

from .output import Output, OutputFolder, add_output_arguments
from .saved_runs import new_parser, refuse_overrides, reserved_stdout

_FILE, _FOLDER = "model.onnx", "hf"


def export(arguments: Sequence[str]) -> int:
    parser = new_parser("export", "Write a run's model for other programs, with how it prepares its inputs.")
    parser.add_argument(
        "--format",
        choices=("onnx", "hf"),
        default="onnx",
        help=f"hf writes a folder for transformers' from_pretrained, by default RUN/{_FOLDER}",
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)  # To say why they are refused.
    add_output_arguments(parser, _FILE)
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        refuse_overrides("export", options.overrides)
        opened = reopen(options.run, [], options.trust_code)
        print(*(_as_onnx if options.format == "onnx" else _as_pretrained)(opened, options), sep="\n", file=out)
    return outcome.FINISHED


def _as_pretrained(opened: Reopened, options: argparse.Namespace) -> list[str]:
    output = OutputFolder(options, _FOLDER, own=("model", "tokenizer", "checkpoints"))

    from ipu_core.inference import hf_export
    from ipu_core.workflows.predict import using_weights

    hf_export.check_exportable(opened.config)
    with using_weights(opened, options.checkpoint) as (weights, source), output.filling() as folder:
        lines = hf_export.write_pretrained(opened.run, opened.config, weights, folder)
    return [f"Weights: {printable(source)}", *lines, f"Wrote {printable(output.path)}"]


def _as_onnx(opened: Reopened, options: argparse.Namespace) -> list[str]:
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
    return [
        f"Weights: {printable(source)}",
        *signature,
        *([] if difference is None else [f"onnxruntime agrees with the model to {difference:.1g}"]),
        f"Wrote {printable(path)} ({len(content) / 1e6:.2f} MB)",
    ]
