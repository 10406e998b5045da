"""The files of a report."""

from __future__ import annotations

from pathlib import Path

from ipu_core import pages
from ipu_core.runs.storage import replace_file, storing
from ipu_core.sweeps.text import printable

from . import charts, tables
from .comparison import Comparison

FILES = ("report.csv", "report.md", "report.html")


def write_report(comparison: Comparison, title: str, folder: Path) -> str:
    """Returns a line that says where it is."""
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    texts = (tables.as_csv(comparison), tables.as_markdown(comparison), _as_html(comparison, title))
    for name, text in zip(FILES, texts):
        replace_file(folder / name, text.encode())
    return f"Report: {folder / FILES[-1]}, beside {' and '.join(FILES[:-1])}"


def _as_html(comparison: Comparison, title: str) -> str:
    return pages.render(
        Path(__file__).with_name("page.html"),
        title=printable(title),
        cells=tables.cells(comparison),
        legend=tables.legend(comparison),
        findings=tables.findings(comparison),
        troubles=list(tables.troubles(comparison)),
        curves=list(charts.learning_curves(comparison)),
        effects=list(charts.scores_against_settings(comparison)),
        most_points=charts.MOST_POINTS,
        colour=charts.colour,
        printable=printable,
    )
