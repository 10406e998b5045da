"""A comparison's tables as LaTeX, to `\\input` in a document that uses booktabs."""

from __future__ import annotations

import re
from typing import Iterator

from ipu_core.sweeps.text import for_latex

from . import tables
from .comparison import Comparison


def as_latex(comparison: Comparison) -> str:
    """What speaks against the numbers is in comments, for the author to weigh."""
    notes = [*tables.setting(comparison), *tables.findings(comparison), *tables.troubles(comparison)]
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {for_latex(each)}" for each in notes)]
    for table in tables.all_tables(comparison, with_speed=tables.is_on_hardware(comparison)):
        lines += ["", *_table(table)]
    return "\n".join(lines) + "\n"


def _table(table: tables.Table) -> Iterator[str]:
    heading, *rows = table.rows
    yield from (r"\begin{table}", r"\centering", r"\small", rf"\caption{{{for_latex(table.note)}}}")
    yield rf"\begin{{tabular}}{{{'l' * table.text_columns}{'r' * (len(heading) - table.text_columns)}}}"
    yield from (r"\toprule", " & ".join(map(for_latex, heading)) + r" \\", r"\midrule")
    for row in rows:
        cells = [*map(for_latex, row[: table.text_columns]), *map(_maths, row[table.text_columns :])]
        yield " & ".join(cells) + r" \\"
    yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")


def _maths(cell: str) -> str:
    if cell == tables.TIED:
        return cell
    cell = re.sub(r"e([-+]\d+)", lambda match: rf"\times10^{{{int(match[1])}}}", cell)
    cell = re.sub(r"(?<=\d),(?=\d)", "{,}", cell).replace("±", r"\pm").replace(" [", r"\;[").replace("inf", r"\infty")
    return f"${cell.replace(tables.STAR, r'^{*}')}$" if cell else ""
