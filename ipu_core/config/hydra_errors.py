"""Hydra's complaints about a command line, reworded to say what to type instead."""

from __future__ import annotations

import contextlib
import re
import shlex
from typing import Iterator, Sequence

import yaml
from hydra._internal.utils import get_args_parser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from . import groups
from .errors import InputError
from .hydra_limits import check_nesting
from .parse import unknown_key


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn what reading a config raises for a user's mistake into an InputError."""
    try:
        yield
    except BrokenPipeError:  # As under `--help | head`, which is no mistake.
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise _explain(error) from error


def with_overrides_together(arguments: Sequence[str]) -> list[str]:
    """Hydra takes no flag between two overrides, and answers `--epochs 3` with a page of its own flags."""
    parser = get_args_parser()
    if not parser.parse_known_args(arguments)[1]:
        return list(arguments)
    given, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise InputError(
            f"{unknown[0].partition('=')[0]} is not a flag. A setting is written as key=value, as in epochs=3. "
            "--help lists the keys, --hydra-help the flags, and `ipu-core plan` is a dry run."
        )
    return [*given.overrides, *(each for each in arguments if each not in given.overrides)]


def check_option_names(arguments: Sequence[str]) -> None:
    """Hydra reads `precision=16.16` as a number and crashes, and merges the options in `model=[cnn,vit]`."""
    check_nesting(arguments)
    for group, equals, values in (argument.lstrip("+").partition("=") for argument in arguments):
        known = groups.options(group) if equals else []
        if group == "logger":  # The one group whose options combine.
            values = re.sub(r"\[([^][]+)\]", r"\1", values).replace(" ", "")
        for value in [values] if values.startswith("[") else values.split(","):
            if group in groups.PRESETS and value == "null":
                continue
            if known and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|\[.*|", value, re.IGNORECASE):
                raise InputError(groups.unknown_option(group, value, known))


def _explain(error: Exception) -> InputError:
    message = str(error)
    if isinstance(error, RecursionError):
        return InputError("The config's defaults lists or interpolations include themselves, or nest too deeply.")
    preset = re.match(r"In '((\w+)/[^']+)': Could not (override|find) '\w+@\2\.", message)
    if preset and preset[2] in groups.PRESETS:
        return InputError(groups.lacks_header(f"{preset[1]}.yaml"))
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if error.options or group == "logger":  # Hydra names no options for an item of a list.
            return InputError(groups.unknown_option(group, name, list(error.options or groups.options(group))))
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
        return InputError(unknown_key(unknown[1], _keys_beside(error)))
    twice = re.match(r"Multiple values for (\w+)\.", message)
    if twice:
        return InputError(f"{twice[1]} is already a group of the config: write {twice[1]}=OPTION, without the +.")
    return InputError(message.split("\nConfig search path")[0].strip() or str(error.__cause__))


def _keys_beside(error: Exception) -> list[str]:
    """The full names of the keys in the section that Hydra could not override."""
    cause = error.__cause__
    if not isinstance(cause, OmegaConfBaseException) or not isinstance(cause.parent_node, DictConfig):
        return []
    section, dot, _ = str(cause.full_key).rpartition(".")
    return [f"{section}{dot}{key!s}" for key in cause.parent_node]
