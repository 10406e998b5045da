"""Setting options from text: a file of calls, or JSON."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from . import enums

_DTYPES = {f"torch.{name}": getattr(torch, name) for name in ("half", "float16", "float", "float32")}


class ConfigFileError(Exception):
    """Options were given as text that cannot be read."""


def apply_file(options: Any, path: str | os.PathLike[str]) -> None:
    calls = []
    for number, line in enumerate(map(str.strip, Path(path).read_text(encoding="utf-8").splitlines()), 1):
        if line and not line.startswith("#"):
            try:  # The blank lines give a traceback the right line of the file.
                calls.append(compile("\n" * (number - 1) + f"options.{line}", os.fspath(path), "exec"))
            except SyntaxError as error:
                raise ConfigFileError(
                    f"SyntaxError at line {number} of {Path(path).name}: {error.msg}, in {line!r} ({path})"
                ) from None
    for call in calls:
        exec(call, {"options": options, "poptorch": sys.modules[__package__ or ""], "torch": torch})


def apply_json(options: Any, text: str, source: str) -> None:
    try:
        calls = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigFileError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(calls, dict):
        raise ConfigFileError(f'{source} must be an object, such as {{"deviceIterations": 4}}.')
    for name, arguments in calls.items():
        if any(part.startswith("_") and part not in ("_Popart", "_popart") for part in name.split(".")):
            raise ConfigFileError(f"{source} names {name}, which is not a setter.")
        setter = functools.reduce(getattr, name.split("."), options)
        setter(*map(_named_value, arguments if isinstance(arguments, list) else [arguments]))


def _named_value(value: Any) -> Any:
    """JSON has no enumerations or dtypes, so they are spelt as in "OutputMode.All" and "torch.half"."""
    if not isinstance(value, str):
        return value
    kind, _, member = value.rpartition(".")
    members = getattr(getattr(enums, kind.rpartition(".")[2], None), "__members__", {})
    return members.get(member, _DTYPES.get(value, value))
