"""Building what a `_target_` names."""

from __future__ import annotations

import inspect
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from ipu_core.config import InputError
from ipu_core.config.schema import Component


def build(component: Component, *args: Any, **supplied: Any) -> Any:
    """Call the target with the config's arguments, and with those that the run supplies."""
    name = f"{component.group}._target_={component.target}"
    try:
        # A partial, so that the target's own errors reach the user unwrapped.
        factory = instantiate({"_target_": component.target, **component.arguments}, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot load {name}: {error.__cause__ or error}") from error
    try:
        inspect.signature(factory.func).bind(*args, **{**factory.keywords, **supplied})
    except TypeError as error:
        raise InputError(f"{name} cannot take its arguments: {error}.") from error
    return factory(*args, **supplied)
