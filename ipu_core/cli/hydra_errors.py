"""Hydra's complaints about a command line, reworded to say what to type instead."""

from __future__ import annotations

import re
import shlex
from typing import Sequence

from hydra.errors import MissingConfigException, OverrideParseException

from ipu_core.config import InputError, groups
from ipu_core.config.parse import unknown_key


def check_option_names(arguments: Sequence[str]) -> None:
    """Hydra reads `precision=16.16` as a number and crashes, and merges the options in `model=[cnn,vit]`."""
    for group, equals, values in (argument.lstrip("+").partition("=") for argument in arguments):
        known = groups.options(group) if equals else []
        for value in [values] if values.startswith("[") else values.split(","):
            if group in ("experiment", "debug") and value == "null":
                continue
            if known and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|\[.*|", value, re.IGNORECASE):
                raise InputError(groups.unknown_option(group, value, known))


def explain(error: Exception) -> InputError:
    message = str(error)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return InputError(groups.unknown_option(group, name, list(error.options)))
    if isinstance(error, OverrideParseException):
        key, equals, value = error.override.partition("=")
        if not equals:
            return InputError(f"{error.override} is not an override. Write key=value or group=option.")
        quoted = shlex.quote(f'{key}="{value}"')
        return InputError(
            f"Cannot read the override {error.override}. Check its brackets. A path or other text that holds =, ~, "
            f"a comma or a non-ASCII letter needs quotes, as in {quoted}"
        )
    unknown = re.match(r"Could not override '([^']+)'\.\s+To append", message)
    if unknown:
        return InputError(unknown_key(unknown[1]))
    twice = re.match(r"Multiple values for (\w+)\.", message)
    if twice:
        return InputError(f"{twice[1]} is already a group of the config: write {twice[1]}=OPTION, without the +.")
    return InputError(message.split("\nConfig search path")[0].strip() or str(error.__cause__))
