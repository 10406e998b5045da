"""The files of a report."""

from __future__ import annotations

import collections
import re
from pathlib import Path
from typing import Iterable

from ipu_core import pages
from ipu_core.runs.storage import replace_file, storing
from ipu_core.sweeps.text import printable

from . import charts, tables
from .comparison import Comparison
from .drawing import Chart, Key
from .latex import as_latex

FILES = ("report.csv", "report.md", "report.tex", "report.html")
FIGURES = "report_figures"
_OUR_FIGURE = re.compile(r"(curve_|difference_|.*_against_)[\w-]*\.pdf")


def write_report(comparison: Comparison, title: str, folder: Path) -> str:
    """Returns a line that says where it is."""
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, form in zip(FILES, (tables.as_csv, tables.as_markdown, as_latex)):
        replace_file(folder / name, form(comparison).encode())
    key = Key(comparison)
    drawn = {
        "differences": list(charts.differences(comparison, key)),
        "curves": list(charts.learning_curves(comparison, key)),
        "effects": list(charts.scores_against_settings(comparison, key)),
    }
    names = iter(_write_figures([chart for each in drawn.values() for chart in each], folder / FIGURES))
    page = pages.render(
        Path(__file__).with_name("page.html"),
        title=printable(title),
        tables=tables.all_tables(comparison),
        colours=[key.colour(group) for group in comparison.groups],
        colour_means=" and ".join(key.settings),
        setting=tables.setting(comparison),
        findings=tables.findings(comparison),
        troubles=list(tables.troubles(comparison)),
        **{kind: [(chart, f"{FIGURES}/{next(names)}") for chart in each] for kind, each in drawn.items()},
        most_points=charts.MOST_POINTS,
        printable=printable,
    )
    replace_file(folder / FILES[-1], page.encode())
    return f"Report: {folder / FILES[-1]}, beside {', '.join(FILES[:-1])} and {FIGURES}/"


def _write_figures(figures: Iterable[Chart], folder: Path) -> list[str]:
    """Those of an earlier report go, as they would show other numbers than this one. Returns the files' names."""
    with storing(folder):
        if folder.is_symlink():  # In a folder from someone else, it could lead anywhere.
            folder.unlink()
        folder.mkdir(exist_ok=True)
        for earlier in (each for each in folder.iterdir() if _OUR_FIGURE.fullmatch(each.name)):
            earlier.unlink()
    names = []
    seen: collections.Counter[str] = collections.Counter()
    for figure in figures:
        stem = re.sub(r"\W", "_", figure.name, flags=re.ASCII)[:200]
        seen[stem.lower()] += 1
        names.append(f"{stem}.pdf" if seen[stem.lower()] == 1 else f"{stem}-{seen[stem.lower()]}.pdf")
        replace_file(folder / names[-1], figure.pdf)
    return names
