"""The callbacks that the config names."""

from __future__ import annotations

import json

from ipu_core.assembly.components import build, factory_of
from ipu_core.config import Config, InputError
from ipu_core.config.errors import nearest
from ipu_core.config.schema import LIGHTNING, Component
from ipu_core.interfaces import Callback
from ipu_core.lightning_objects import package_of


def build_callbacks(config: Config) -> dict[str, Callback]:
    """By their keys in the config, under which a checkpoint keeps their state. Lightning's are left to its trainer."""
    lightnings = [each for each in config.callbacks if package_of(factory_of(each).func, "Callback")]
    if lightnings and config.trainer.target != LIGHTNING:
        raise InputError(f"{lightnings[0]} is a callback of Lightning's, which needs trainer=lightning.")
    return {each.group: _checked(build(each), each) for each in config.callbacks if each not in lightnings}


def _checked(callback: object, component: Component) -> Callback:
    if not isinstance(callback, Callback):
        raise InputError(f"{component} must give a subclass of ipu_core.Callback, not a {type(callback).__name__}.")
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in events:
            hint = (
                f"Did you mean {nearest(name, events)}?" if nearest(name, events) else f"They are {', '.join(events)}."
            )
            raise InputError(f"{component} has {name}, which is not an event, and would never be called. {hint}")
    try:
        json.dumps(callback.state_dict())
    except TypeError as error:
        raise InputError(f"The state_dict of {component} must hold only what JSON can: {error}.") from error
    return callback
