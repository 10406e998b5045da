"""The three ways in which `predict` writes its results. Each writes them as they come."""

from __future__ import annotations

import csv
import json
from typing import Any, Iterable, Iterator, Mapping, Sequence, TextIO

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.sweeps.text import for_spreadsheet

_USUAL_TOP = 3


def write_json(results: Iterable[Mapping[str, Any]], out: TextIO) -> None:
    out.write("[")
    try:
        for number, result in enumerate(results):
            out.write(f"{',' if number else ''}\n{json.dumps(result)}")
    finally:
        out.write("\n]\n")


def write_lines(results: Iterable[Mapping[str, Any]], out: TextIO, top: int | None) -> None:
    """Without `top`, a line has the three likeliest classes, or the labels that are predicted."""
    for result in results:
        cells = []
        shares, chosen = result.get("probabilities"), result.get("class")
        for name, value in result.items():
            if name == "probabilities" and isinstance(shares, dict):
                count = top or (len(chosen) if isinstance(chosen, list) else _USUAL_TOP)
                cells += [f"{printable(each)}\t{share:.4f}" for each, share in list(shares.items())[:count]]
            elif name != "class" or not isinstance(shares, dict):
                cells.append(f"{value:.7g}" if isinstance(value, float) else printable(_as_text(value)))
        print(*cells, sep="\t", file=out)


def write_csv(results: Iterable[Mapping[str, Any]], out: TextIO, top: int | None, classes: Sequence[str]) -> None:
    """Text is quoted, and an apostrophe comes before any that a spreadsheet would run as a formula."""
    writer, header = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"), None
    order = {name: number for number, name in enumerate(classes)}
    for result in results:
        names, values = zip(*_columns(result, top, order))
        if header is None:
            header = names
            writer.writerow(map(for_spreadsheet, header))
        if names != header:
            raise InputError("The task's answers do not all have the same keys, which CSV needs. Use --json.")
        writer.writerow(x if type(x) in (int, float) else for_spreadsheet(_as_text(x)) for x in values)


def _columns(result: Mapping[str, Any], top: int | None, order: Mapping[str, int]) -> Iterator[tuple[str, Any]]:
    for key, value in result.items():
        if key == "probabilities" and isinstance(value, dict) and top:
            for rank, (name, share) in enumerate(value.items(), 1):
                yield from ((f"class_{rank}", name), (f"probability_{rank}", share))
        elif key == "probabilities" and isinstance(value, dict):
            names = order if order.keys() == value.keys() else sorted(value)
            yield from ((f"probability_{name}", value[name]) for name in names)
        else:
            yield key, ";".join(map(str, value)) if key == "class" and isinstance(value, list) else value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
