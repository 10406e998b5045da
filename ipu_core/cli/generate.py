"""`ipu-core generate RUN --prompt TEXT`"""

from __future__ import annotations

import argparse
from typing import Sequence

from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.workflows.reopen import reopen

from .saved_runs import new_parser, refuse_overrides, reserved_stdout

_SAMPLING = {
    "max_tokens": (int, "N", "add at most so many tokens (default: 50)"),
    "temperature": (float, "T", "divide the logits by this; 0 takes the likeliest token (default: 0.8)"),
    "top_k": (int, "K", "draw from the K likeliest tokens; 0 is all (default: 50)"),
    "top_p": (float, "P", "and from the fewest of those that hold this share of the probability (default: 1)"),
    "seed": (int, "N", "of the draws (default: 0)"),
}


def generate(arguments: Sequence[str]) -> int:
    parser = new_parser("generate", "Continue a text with a run's language model, in float32 on the CPU.")
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)  # To say why they are refused.
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    for name, (kind, metavar, description) in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=description)
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        refuse_overrides("generate", options.overrides)
        opened = reopen(options.run, [], options.trust_code)

        from ipu_core.inference.generate import Sampling
        from ipu_core.workflows.generate import generate

        sampling = Sampling(**{name: value for name in _SAMPLING if (value := getattr(options, name)) is not None})
        text = generate(opened, options.checkpoint, options.prompt, sampling)
        # A model can write a terminal's control codes.
        print("\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n")), file=out)
    return outcome.FINISHED
