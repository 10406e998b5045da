"""Composing a config with Hydra, from the user's conf/ and the package's."""

from __future__ import annotations

import contextlib
import importlib
import sys
from pathlib import Path
from typing import Any, ClassVar, Iterator, Sequence

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from . import hydra_errors, hydra_limits
from .groups import CONF
from .schema import Config
from .smoke import shrunk_if_smoke


@contextlib.contextmanager
def composing(overrides: Sequence[str], config_dir: str | None = None) -> Iterator[DictConfig]:
    """Give the config that `train` would compose. Read it inside the block, where Hydra's errors become InputErrors.

    `hydra.initialize` would refuse to run inside a caller's own Hydra app, and would change that app's state.
    """
    hydra_errors.check_option_names(overrides)
    with hydra_errors.explained(), _fresh_hydra_state(), hydra_limits.applied():
        search_path = create_config_search_path(str(CONF))
        _add_folders(search_path, user_folders(config_dir))
        yield ConfigLoaderImpl(search_path).load_configuration("config", list(overrides), RunMode.RUN)


def resolved_values(composed: DictConfig) -> dict[str, Any]:
    """The config as plain values, as a run's config.yaml holds it."""
    return shrunk_if_smoke(hydra_limits.resolved(hydra_limits.without_hydra(composed)))


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0].lstrip("+~") for override in overrides}


def user_folders(config_dir: str | None) -> list[Path]:
    folders = dict.fromkeys(Path(name).resolve() for name in (config_dir, "conf") if name)
    return [folder for folder in folders if folder.is_dir() and folder != CONF]


@contextlib.contextmanager
def overlaid_conf(config_dir: str | None) -> Iterator[list[Path]]:
    """Make `hydra.main` look in `config_dir`, then in ./conf, then in the package. Gives the first two."""
    _Overlay.folders = user_folders(config_dir)
    Plugins.instance().register(_Overlay)
    try:
        yield _Overlay.folders
    finally:
        _Overlay.folders = []


@contextlib.contextmanager
def importing_from(folder: str, config: Config) -> Iterator[None]:
    """Put `folder` first on the import path, as `python -m` does, if the config names a user's code."""
    if all(each.is_ours for each in config.components):
        yield
        return
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


class _Overlay(SearchPathPlugin):
    """Hydra's own ways of adding a folder put it last, where it loses to our files of the same name."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        _add_folders(search_path, self.folders)


def _add_folders(search_path: ConfigSearchPath, folders: Sequence[Path]) -> None:
    if folders:  # A user's config.yaml hides ours, so it needs another name by which to extend it.
        ConfigStore.instance().store("ipu_core", OmegaConf.load(CONF / "config.yaml"), provider="ipu-core")
    # A folder named by --config-path, such as a run's, takes the place of ours and stays first.
    is_ours = any(each.provider == "main" and each.path == str(CONF) for each in search_path.get_path())
    for folder in folders:
        if is_ours:
            search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
        else:
            search_path.append("user", f"file://{folder}")


@contextlib.contextmanager
def _fresh_hydra_state() -> Iterator[None]:
    singletons, resolvers = (HydraConfig, JobRuntime, version.VersionBase), ("now", "hydra", "python_version")
    with _set_aside(Singleton._instances, singletons), _set_aside(BaseContainer._resolvers, resolvers):
        setup_globals()
        version.setbase("1.3")
        JobRuntime().set("name", "train")
        yield


@contextlib.contextmanager
def _set_aside(registry: dict[Any, Any], keys: Sequence[Any]) -> Iterator[None]:
    before = {key: registry.pop(key) for key in keys if key in registry}
    try:
        yield
    finally:
        for key in keys:
            registry.pop(key, None)
        registry.update(before)
