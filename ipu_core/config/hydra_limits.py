"""Our limits, applied to what Hydra reads before it can hang on it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import Any, Iterator, Sequence

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, RangeSweep
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from .errors import InputError
from .limits import MOST_INTERPOLATIONS, MOST_JOBS, MOST_LEVELS, check_yaml
from .patching import replaced
from .schema import TRANSFORMERS

_load_config, _load, _resolve_in_place = ConfigRepository.load_config, OmegaConf.load, OmegaConf.resolve
_resolve = Container._resolve_interpolation_from_parse_tree
_apply_overrides = ConfigLoaderImpl._apply_overrides_to_config


@contextlib.contextmanager
def applied(to_resolve: bool = False) -> Iterator[None]:
    """Hydra reads each file with `OmegaConf.load`, and answers --resolve with `OmegaConf.resolve`.

    Their other uses, as by the user's own code, are left alone.
    """

    def load(file: Any) -> Any:
        name = getattr(file, "name", None) if hasattr(file, "read") else file
        if isinstance(name, (str, Path)) and Path(name).is_file():
            with open(name, "rb") as content:
                check_yaml(content, name)
        return _load(file)

    def load_config(repository: ConfigRepository, config_path: str) -> Any:
        with replaced(OmegaConf, "load", staticmethod(load)):
            return _load_config(repository, config_path)

    def resolve(config: DictConfig) -> None:
        resolved(without_hydra(config), throw_on_missing=False)
        _resolve_in_place(config)

    resolving = staticmethod(resolve if to_resolve else _resolve_in_place)
    with replaced(ConfigRepository, "load_config", load_config), replaced(OmegaConf, "resolve", resolving):  # noqa: SIM117
        with replaced(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(apply_overrides)):
            yield


def apply_overrides(overrides: list[Override], config: DictConfig) -> None:
    """`model.config.KEY` needs no +, since only the architecture knows its keys, and it refuses any other."""
    for each in overrides:
        is_open = each.key_or_group.startswith("model.config.") and not each.is_delete()
        if is_open and OmegaConf.select(config, "model._target_") in TRANSFORMERS:
            each = dataclasses.replace(each, type=OverrideType.FORCE_ADD)
        _apply_overrides([each], config)


def without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def resolved(config: DictConfig, throw_on_missing: bool = True) -> Any:
    """OmegaConf resolves a key anew at each mention, so forty lines that each double the last never end."""
    counter = itertools.count(1)

    def resolve(*args: Any, **kwargs: Any) -> Any:
        if next(counter) > MOST_INTERPOLATIONS:
            message = f"It needs too many interpolations. The limit is {MOST_INTERPOLATIONS:,} for a config."
            raise InterpolationResolutionError(message)
        return _resolve(*args, **kwargs)

    try:
        with replaced(Container, "_resolve_interpolation_from_parse_tree", resolve):
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=throw_on_missing)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def check_nesting(overrides: Sequence[str]) -> None:
    for key, _, value in (each.partition("=") for each in overrides):
        steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(r"[][{}()]", value))
        if len(re.findall(r"[.[]", key)) + max(itertools.accumulate(steps, initial=0)) >= MOST_LEVELS:
            raise InputError(f"The override of {key[:60]} is nested too deeply. The limit is {MOST_LEVELS} levels.")


def check_job_count(config: DictConfig) -> None:
    """Before the sweeper lists the jobs."""
    sweeper = config.hydra.sweeper
    counts = [sweeper.get("n_jobs") or 1, sweeper.get("n_trials") or 1]
    if sweeper["_target_"].endswith(".BasicSweeper") or "Grid" in str(sweeper.get("sampler")):
        lines = [
            *(f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()),
            *config.hydra.overrides.task,
        ]
        last = {each.get_key_element(): each for each in OverridesParser.create().parse_overrides(lines)}
        counts.append(math.prod(_choices(each._value) for each in last.values()))
    if max(counts) > MOST_JOBS:
        raise InputError(f"This sweep has too many jobs. The limit is {MOST_JOBS:,}: sweep fewer values, or split it.")


def _choices(value: Any) -> int:
    if isinstance(value, RangeSweep):
        return sum(1 for _ in itertools.islice(value.range(), MOST_JOBS + 1))
    return len(getattr(value, "list", [value]))
