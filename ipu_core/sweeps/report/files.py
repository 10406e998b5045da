"""The files of a report."""

from __future__ import annotations

from pathlib import Path

from ipu_core.runs.storage import replace_file, storing

from . import tables
from .comparison import Comparison
from .page import as_html

FILES = ("report.csv", "report.md", "report.html")


def write_report(comparison: Comparison, title: str, folder: Path) -> str:
    """Returns a line that says where it is."""
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    texts = (tables.as_csv(comparison), tables.as_markdown(comparison), as_html(comparison, title))
    for name, text in zip(FILES, texts):
        replace_file(folder / name, text.encode())
    return f"Report: {folder / FILES[-1]}, beside {' and '.join(FILES[:-1])}"
