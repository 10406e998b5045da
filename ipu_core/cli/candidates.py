"""The words that could finish a command line. With none, the shell completes a file's name."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from hydra._internal.utils import get_args_parser
from omegaconf import OmegaConf

from ipu_core.config import InputError
from ipu_core.config.compose import composing, user_folders
from ipu_core.config.groups import CONF, PRESETS
from ipu_core.config.patching import replaced
from ipu_core.runs.saved import open_run

from .main import COMMANDS, load_command

_COMPOSING = ("train", "plan")
_OVERRIDING_A_RUN = ("resume", "evaluate", "diagnose")
_PLAIN = re.compile(r"[\w.,=+~/\[-]+")  # A name from a user's file must mean nothing to the shell.


def candidates(line: str) -> list[str]:
    try:
        words = shlex.split(f"{line}_")[1:]  # The mark keeps an empty last word.
    except ValueError:  # Within quotes.
        return []
    if not words:
        return []
    *before, word = [*words[:-1], words[-1][:-1]]
    found = _after_command(before[0], before[1:], word) if before else [*COMMANDS, "--help", "--version"]
    shown = {each for each in found if each.startswith(word) and _PLAIN.fullmatch(each)}
    return sorted(each for each in shown if word or not each.startswith("-"))


def _after_command(command: str, before: Sequence[str], word: str) -> Iterable[str]:
    if command not in COMMANDS or command == "run":  # What follows `run` is the program's own.
        return []
    actions = [each for each in _parser_of(command)._actions if each.help != argparse.SUPPRESS]
    flags = {flag: action for action in actions for flag in action.option_strings}
    if word.startswith("-"):
        flag, equals, _ = word.partition("=")
        if equals and flag in flags:
            return [f"{flag}={choice}" for choice in flags[flag].choices or ()]
        return [flag for flag in flags if flag.startswith("--")]
    if before and before[-1] in flags and flags[before[-1]].nargs != 0:
        return flags[before[-1]].choices or ()
    if command in _COMPOSING:
        return _overrides(before, word, None)
    runs = [each for each in map(os.path.expanduser, before) if os.path.isdir(each)]
    if command in _OVERRIDING_A_RUN and runs:
        return _overrides(before, word, Path(runs[0]))
    return [choice for each in actions if not each.option_strings and not before for choice in each.choices or ()]


def _parser_of(command: str) -> argparse.ArgumentParser:
    """Each command builds its parser as it runs, so it is asked for its help, and stopped there."""
    if command == "train":
        return get_args_parser()
    parsers: list[argparse.ArgumentParser] = []
    noting = replaced(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    with noting, contextlib.suppress(SystemExit):
        load_command(command)(["--help"])
    return parsers[0]


def _overrides(before: Sequence[str], word: str, run: Path | None) -> list[str]:
    folders = re.findall(r"(?:^|\0)(?:--config-dir|-cd)[\0=]([^\0]+)", "\0".join(before))
    config_dir = os.path.expanduser(folders[-1]) if folders else None
    groups = {name: each for name, each in _groups(config_dir).items() if not (run and name in PRESETS)}
    key, equals, value = word.lstrip("+~").partition("=")
    if equals and key in groups:
        start = word[: len(word) - len(re.split(r"[,\[]", value)[-1])]  # A sweep or a list has several.
        return [start + option for option in groups[key]]
    sign = word[: len(word) - len(word.lstrip("+~"))]
    found = [] if equals else [f"{name}=" for name in groups]
    # Only the choice of options changes which keys there are. Of a sweep's, the first stands for all.
    choices = [
        each.partition(",")[0] for each in before if each.lstrip("+").partition("=")[0] in groups and "[" not in each
    ]
    with contextlib.suppress(InputError):  # The command itself will say what is wrong.
        if run:
            found += _keys(open_run(run).values, key, bool(equals))
        else:
            with composing(choices, config_dir) as composed:
                found += _keys(OmegaConf.to_container(composed), key, bool(equals))
    return [sign + each for each in found]


def _groups(config_dir: str | None) -> dict[str, set[str]]:
    """Each group's options. Hydra's own way to list them takes several times as long."""
    groups: dict[str, set[str]] = {}
    for folder in (*user_folders(config_dir), CONF):
        for file in folder.glob("*/**/*.yaml"):
            groups.setdefault(file.parent.relative_to(folder).as_posix(), set()).add(file.stem)
    # Plugins add to Hydra's own groups, so the files would show only a part.
    return {name: options for name, options in groups.items() if not name.startswith("hydra/")}


def _keys(values: Any, typed: str, wants_value: bool) -> list[str]:
    """One level at a time: `ipu.`, and then `ipu.replicas=`."""
    *sections, last = typed.split(".")
    for section in sections:
        values = values.get(section) if isinstance(values, Mapping) else None
    if not isinstance(values, Mapping):
        return []
    if wants_value:
        return [f"{typed}=true", f"{typed}=false"] if isinstance(values.get(last), bool) else []
    start = typed[: len(typed) - len(last)]
    return [f"{start}{name}{'.' if isinstance(value, Mapping) else '='}" for name, value in values.items()]
