"""Building what a `_target_` names."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import logging
import random
from typing import Any, Mapping

import numpy as np
import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from ipu_core.config import Config, InputError, groups
from ipu_core.config.data_keys import DATA_TARGETS, DEFAULT_DATA, OWN_DATA, TEXTS
from ipu_core.config.schema import LIGHTNING, Component
from ipu_core.data import text
from ipu_core.data.lightning_hooks import loaders_of
from ipu_core.data.spelling import SPLITS
from ipu_core.data.texts import hf_datasets
from ipu_core.data.user_dataset import UserData
from ipu_core.imports import import_for_good
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import package_of_owner
from ipu_core.runs.code import own_files

_log = logging.getLogger(__name__)


def import_trainer(config: Config) -> None:
    """Before the data is built, which may run a user's code."""
    if config.trainer.target == LIGHTNING:
        import_for_good("pytorch_lightning")


def factory_of(component: Component) -> functools.partial[Any]:
    """The target with the config's arguments. Calling it lets the target's own errors reach the user unwrapped."""
    if component.is_ours:
        # Hydra would resolve any ${...} in their text, which may come from someone else's run.
        target, arguments = get_object(component.target), copy.deepcopy(component.arguments)
        if "run_folder" in _signature(target).parameters:
            arguments["run_folder"] = component.run_folder
        return functools.partial(target, **arguments)
    try:
        return instantiate({"_target_": component.target, **component.arguments}, _partial_=True, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ and error.__cause__.__cause__
        # Hydra would ask whether the user's own module is installed.
        if isinstance(cause, ModuleNotFoundError) and not component.target.startswith(f"{cause.name}."):
            raise InputError(f"Cannot load {component}: it imports {cause.name}, which is not installed.") from error
        raise InputError(f"Cannot load {component}: {error.__cause__ or error}") from error
    finally:
        own_files()  # Hashes what was just imported, before the user can edit it.


def check_arguments(component: Component, factory: functools.partial[Any], *args: Any, **supplied: Any) -> None:
    try:
        _signature(factory.func).bind(*args, **{**factory.keywords, **supplied})
    except TypeError as error:
        raise InputError(f"{component} cannot take its arguments: {error}.") from error


def build(component: Component, *args: Any, **supplied: Any) -> Any:
    """Call the target with the config's arguments, and with those that the run supplies."""
    return _call(component, factory_of(component), *args, **supplied)


def build_with_offer(component: Component, offered: Mapping[str, Any]) -> Any:
    """Supply only what the target asks for."""
    factory = factory_of(component)
    parameters = _signature(factory.func).parameters
    for name, value in offered.items():
        if factory.keywords.get(name, value) != value:
            _log.warning(
                f"Warning: {component.group}.{name}={factory.keywords[name]} is replaced by the data's, {value}. "
                "If the argument means something else, rename it."
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        try:
            return _call(component, factory, **offered)
        except TypeError as error:  # A factory often hands its **kwargs on, to a class that takes none of ours.
            if not any(f"unexpected keyword argument '{name}'" in str(error) for name in offered):
                raise
    return _call(component, factory, **{name: offered[name] for name in offered if name in parameters})


def build_data(config: Config) -> Data:
    """The target gives a `Data`, its Datasets or loaders, or Lightning's hooks for them. Or it is called for each."""
    component, text_keys = _apart_from_text_keys(_without_default_keys(config.data))
    factory = factory_of(component)
    parameters = _signature(factory.func).parameters
    if component.is_ours:
        offered = {"target_kind": target_kind(config), "config": config, "build_model": lambda: build(config.model)}
        factory = functools.partial(factory, **{name: offered[name] for name in offered if name in parameters})
    seed_generators(config.seed)
    unset = {} if package_of_owner(factory.func) else {k: v for k, v in parameters.items() if k not in factory.keywords}
    split, flag = unset.get("split"), unset.get("train")
    if split and (split.default is split.empty or split.default == "train"):
        made = tuple(_call(component, factory, split=name) for name in ("train", "val"))
        # Only if it says so: many Datasets take any split but "train" for the validation set.
        if getattr(made[0], "has_test_split", False):
            made += (_call(component, factory, split="test"),)
    elif flag and inspect.isclass(factory.func) and (flag.default is flag.empty or isinstance(flag.default, bool)):
        made = tuple(_call(component, factory, train=each) for each in (True, False))
    else:
        made = _call(component, factory)
    if isinstance(made, Data):
        return made
    user_data = functools.partial(UserData, micro_batch=config.ipu.micro_batch, seed=config.seed)
    if package_of_owner(type(made)) and not text_keys:
        train, val, test = loaders_of(made, config)
        source = config.model.target if component.target == OWN_DATA else component.target
        return user_data(train, val, source, test, owner=made)
    theirs = hf_datasets.splits_of(made)
    if theirs and (text_keys or hf_datasets.has_texts(theirs["train"])):
        keys = hf_datasets.as_files(theirs, text_keys)
        data = text(**keys, target_kind=target_kind(config), run_folder=component.run_folder, config=config)
        data.source = component.target
        return data
    if text_keys:
        raise InputError(f"{component} has the keys of data=text, so it must give a `datasets.Dataset` or several.")
    if theirs and "val" in theirs:
        made = hf_datasets.as_samples(theirs, target_kind(config))
    made = _in_order(made)
    if not isinstance(made, (tuple, list)) or len(made) not in (2, 3):
        raise InputError(
            f"{component} gave one {type(made).__name__}, but a run needs two Datasets or DataLoaders. Let it take "
            '`split`, which will be "train" and then "val", or return (train, val) or (train, val, test).'
        )
    return user_data(made[0], made[1], component.target, *made[2:])


def _in_order(made: Any) -> Any:
    """A lone loader is for training, and `load_dataset(streaming=True)` gives the splits by name."""
    if isinstance(made, torch.utils.data.DataLoader):
        return made, None
    named = {SPLITS.get(str(name).lower()): each for name, each in made.items()} if isinstance(made, Mapping) else {}
    return (named["train"], named["val"], named.get("test")) if {"train", "val"} <= set(named) else made


def _without_default_keys(component: Component) -> Component:
    """`data._target_=A_DATAMODULE` on the command line leaves the default data's keys, which are not meant for it."""
    given = component.arguments
    if component.is_ours or not given or not package_of_owner(factory_of(component).func):
        return component
    default = groups.shipped_option("data", DEFAULT_DATA)
    if not set(default) <= {"_target_", *given}:
        return component
    kept = {name: value for name, value in given.items() if name not in default or value != default[name]}
    return dataclasses.replace(component, arguments=kept)


def _apart_from_text_keys(component: Component) -> tuple[Component, dict[str, Any]]:
    """A user's target that gives Hugging Face's Datasets is configured with `data=text`'s keys beside its own."""
    rules, given = DATA_TARGETS[TEXTS], component.arguments
    if component.is_ours or "text" not in given:
        return component, {}
    parameters = _signature(factory_of(component).func).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    is_meant = set(rules) <= set(given) or component.target.startswith("datasets.")
    if not is_meant and (takes_any or "text" in parameters):
        return component, {}
    ours = {name: value for name, value in given.items() if name in rules}
    for name in (name for name, value in ours.items() if not rules[name].accepts(value)):
        raise InputError(f"data.{name} must be {rules[name].description}, not {ours[name]!r}.")
    return dataclasses.replace(component, arguments={k: v for k, v in given.items() if k not in ours}), ours


def target_kind(config: Config) -> str | None:
    """What the task takes a sample's target to be. None if it does not say."""
    return getattr(factory_of(dataclasses.replace(config.task, arguments={})).func, "target_kind", None)


def seed_generators(seed: int) -> None:
    """All that a user's constructor may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _call(component: Component, factory: functools.partial[Any], /, *args: Any, **supplied: Any) -> Any:
    check_arguments(component, factory, *args, **supplied)
    return factory(*args, **supplied)


def _signature(target: Any) -> inspect.Signature:
    if inspect.isclass(target) and issubclass(target, torch.utils.data.Dataset):
        # Python 3.8 would give that of `Generic.__new__`, which takes anything.
        return inspect.signature(functools.partial(target.__init__, None))
    return inspect.signature(target)
