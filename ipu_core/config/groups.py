"""The options that conf/ ships in each group."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable

import yaml
from omegaconf import OmegaConf

from ipu_core.paths import shipped_folder

from .errors import nearest

CONF = shipped_folder("conf")
PRESETS = ("experiment", "debug")  # The groups whose options set keys anywhere in the config.

# What people type for a precision, from Graphcore's recipes and from Lightning.
_PRECISION_SPELLINGS = {
    "fp32": ("32.32", "32", "float32", "float", "32-true", "full"),
    "mixed": ("16.32", "16-mixed", "mixed_float16", "amp"),
    "fp16": ("16.16", "16", "float16", "half", "16-true"),
    "bf16": ("bfloat16", "bf16-mixed", "mixed_bfloat16"),
    "fp8": ("8", "float8"),
}


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml")) if group.isidentifier() else []


def options_with_key(group: str, name: str) -> list[str]:
    """Those of the group's options that set the key, or inherit it."""
    return [option for option in options(group) if name in shipped_option(group, option, _load_quickly)]


def shipped_values(group: str, target: str, name: str) -> list[Any]:
    """What the group's options for that target set the key to. Any other value is the user's own."""
    return [each.get(name) for each in shipped_options(group).values() if each.get("_target_") == target]


def shipped_options(group: str) -> dict[str, dict[str, Any]]:
    return {option: shipped_option(group, option) for option in options(group)}


def shipped_option(group: str, option: str, load: Callable[[Path], Any] | None = None) -> dict[str, Any]:
    """The option's keys and values, with those that it inherits."""
    own = (load or _load)(CONF / group / f"{option}.yaml")
    bases = [shipped_option(group, base, load) for base in own.pop("defaults", []) if base != "_self_"]
    return functools.reduce(_merged, (*bases, own))


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    return {**base, **{name: _merged(base.get(name), value) for name, value in own.items()}}


def _load(path: Path) -> Any:
    return OmegaConf.to_container(OmegaConf.load(path))


def _load_quickly(path: Path) -> Any:
    """Use this only for the keys: libyaml is much faster than OmegaConf's loader, but reads 1e-8 as text."""
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}


def precision_meant_by(spelling: str) -> str | None:
    return next((name for name, others in _PRECISION_SPELLINGS.items() if spelling.lower() in others), None)


def lacks_header(preset: str) -> str:
    return f"Add `# @package _global_` as the first line of {preset}. Without it, a preset cannot set the run's keys."


def unknown_option(group: str, name: str, known: list[str]) -> str:
    meant = precision_meant_by(name) if group == "precision" else None
    if meant:
        hint = f" Use precision={meant}."
    else:
        hint = f" Did you mean {group}={nearest(name, known)}?" if nearest(name, known) else ""
    return f"{group}={name} is not an option.{hint} The options are {', '.join(known)}."
