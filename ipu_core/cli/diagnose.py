"""`ipu-core diagnose RUN [overrides]`"""

from __future__ import annotations

import json
import shlex
from typing import Any, Iterator, Mapping, Sequence

from ipu_core.config.printing import printable
from ipu_core.runs import outcome
from ipu_core.workflows import diagnose as diagnosing

from .output import Output, add_output_arguments
from .saved_runs import new_parser, reserved_stdout

_PAGE = "numerics.html"
_MOST_LAYERS_SHOWN = 10  # So that the advice stays on the screen.


def diagnose(arguments: Sequence[str]) -> int:
    parser = new_parser("diagnose", "Replay a few batches in the run's precision and in float32, layer by layer.")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as precision=fp8 or data.root=DIR")
    parser.add_argument("--batches", type=int, default=4, metavar="N", help="micro batches to replay (default: 4)")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help="the relative error allowed in a weight gradient (default: 0.2, and more below 4 mantissa bits)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_output_arguments(parser, _PAGE)
    options = parser.parse_intermixed_args(arguments)
    with reserved_stdout() as out:
        opened = diagnosing.reopen_to_diagnose(options.run, options.overrides, options.trust_code)
        output = Output(options, _PAGE, numbered=True)
        diagnosis = diagnosing.diagnose(opened, options.checkpoint, options.batches, options.tolerance)

        if diagnosis.result["overrides"]:  # They mend the precision that was replayed, which may not be the run's.
            diagnosis.result["overrides"][:0] = diagnosing.precision_overrides(options.overrides, diagnosis.result)

        from ipu_core.diagnosis import page

        result = {**diagnosis.result, "page": None}
        try:
            result["page"] = str(output.write(page.render(diagnosis).encode(errors="replace")))
        finally:  # A full disk need not cost the findings.
            print(_as_json(result) if options.json else "\n".join(map(printable, _describe(result))), file=out)
    return outcome.FINISHED


def _as_json(result: Mapping[str, Any]) -> str:
    """With null for a number that is not finite."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2)


def _describe(result: Mapping[str, Any]) -> Iterator[str]:
    from ipu_core.diagnosis.page import HEADINGS, cells, setting

    yield from (setting(result), *result["notes"], "", *result["advice"])
    if result["overrides"]:
        yield from ("Add to the run's command line:", f"  {shlex.join(result['overrides'])}")
    yield ""
    layers = _worst(result)
    if len(layers) < len(result["layers"]):
        yield f"The worst {len(layers)} of {len(result['layers']):,} layers. The page and --json have all."
    rows = [HEADINGS, *map(cells, layers)]
    width = max(len(row[0]) for row in rows)
    for name, *numbers in rows:
        yield name.ljust(width) + "".join(each.rjust(len(heading) + 3) for each, heading in zip(numbers, HEADINGS[1:]))
    if result["page"]:
        yield from ("", f"Pictures: {result['page']}")


def _worst(result: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """In the model's order. A layer that the advice names counts as worst, since its errors spread to the others."""
    named = {word.rstrip(".,") for line in result["advice"] for word in line.split()}

    def harm(layer: Mapping[str, Any]) -> tuple[bool, float]:
        return layer["name"] in named, max(layer["saturated"] * 100, layer["flushed"], layer["gradient_error"])

    worst = {each["name"] for each in sorted(result["layers"], key=harm, reverse=True)[:_MOST_LAYERS_SHOWN]}
    return [each for each in result["layers"] if each["name"] in worst]
