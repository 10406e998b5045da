"""Keeping users' text as text, wherever it is shown."""

from __future__ import annotations

import re

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LATEX = {
    **{each: f"\\{each}" for each in "&%$#_{}"},
    **{each: f"{{{each}}}" for each in "[]*"},  # At the start of a row, they would be options of the last one's end.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}


def printable(text: str) -> str:
    """On one line, and unable to command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text.replace("\n", " "))


def for_spreadsheet(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text


def for_latex(text: str) -> str:
    """Braces keep two hyphens, commas or quotes from becoming one sign."""
    return re.sub(r"([-,'])(?=\1)", r"\1{}", printable(text).translate(str.maketrans(_LATEX)))


def for_markdown(text: str) -> str:
    """An underscore within a word means nothing, and stays readable."""
    text = re.sub(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
