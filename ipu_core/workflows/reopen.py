"""Opening a saved run, laying overrides over its config, and checking that its code is trusted."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser

from ipu_core import objects
from ipu_core.config import Config, InputError, groups, hydra_errors, load_config
from ipu_core.config.compose import composing
from ipu_core.config.hydra_limits import resolved
from ipu_core.runs.saved import SavedRun, check_trust, open_run


class Reopened(NamedTuple):
    run: SavedRun
    original: Config  # The run's own.
    config: Config  # With the overrides.
    values: dict[str, Any]  # The same, as config.yaml would hold it.
    typed: set[str]  # The groups and keys that the overrides name.


def reopen(path: Path, overrides: Sequence[str], trust_code: bool) -> Reopened:
    """To use a run's model in this process alone, however many trained it."""
    run = open_run(path)
    values = dict(run.values)
    if isinstance(values.get("ipu"), dict):
        values["ipu"] = {name: value for name, value in values["ipu"].items() if name != "stage_processes"}
    return lay_over(dataclasses.replace(run, values=values), overrides, trust_code)


def reopen_to_resume(path: Path, overrides: Sequence[str], trust_code: bool) -> Reopened:
    return lay_over(open_run(path), overrides, trust_code)


def lay_over(run: SavedRun, overrides: Sequence[str], trust_code: bool) -> Reopened:
    """`group=option` replaces the run's whole group, and `key=value` one key, as on train's command line."""
    try:
        original = load_config(run.values, processes=None)
    except InputError as error:
        raise InputError(*(f"In the run's config.yaml: {problem}" for problem in error.problems)) from error
    hydra_errors.check_option_names(overrides)
    with hydra_errors.explained():
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        chosen = {each.key_or_group: each.input_line for each in parsed if groups.options(each.key_or_group)}
        values = {**copy.deepcopy(run.values), **_composed_groups(chosen)}
    for each in parsed:
        if each.is_sweep_override() or each.is_delete():
            raise InputError(f"{each.input_line} must set one value: a saved run cannot be swept, or lose a key.")
        if each.key_or_group not in chosen:
            _set(values, each.key_or_group, each.value())
    config = load_config(values, processes=None)
    check_trust(config, trust_code, [*chosen, *objects.groups_in(values)])
    typed = {each.key_or_group for each in parsed}
    return Reopened(run, original.reopening(run.path), config.reopening(run.path), values, typed)


def _composed_groups(chosen: dict[str, Any]) -> dict[str, Any]:
    if "experiment" in chosen:
        raise InputError("An experiment cannot be applied to a saved run. Name the groups or keys to change.")
    if "debug" in chosen:
        raise InputError("debug is for a new run, and cannot be applied to a saved one.")
    if not chosen:
        return {}
    with composing(list(chosen.values())) as composed:
        return {group: resolved(composed[group]) for group in chosen}


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise InputError(f"{key} is not a key: {section} is a single value, and has no keys under it.")
    values[name] = value
