"""Work that Hydra 1.3 does at every start and that cannot change its answer. It has no setting for any of it."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Iterator

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType

from .groups import CONF

_hydras_get_mode, _hydras_options = Hydra.get_mode, ConfigLoaderImpl.get_group_options


@contextlib.contextmanager
def replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    """As `unittest.mock.patch.object`, which is slow to import."""
    before = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    # Each composition copies the whole store. The copy is only read, and a store hands out copies of its configs.
    ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]
    try:
        with replaced(Hydra, "get_mode", _get_mode), replaced(ConfigLoaderImpl, "get_group_options", _options):
            yield
    finally:
        del ConfigStore.__deepcopy__  # type: ignore[attr-defined]
        _listed.cache_clear()


def _options(
    self: ConfigLoaderImpl,
    group_name: str,
    results_filter: ObjectType | None = ObjectType.CONFIG,
    config_name: str | None = None,
    overrides: list[str] | None = None,
) -> list[str]:
    """--help asks a hundred times, and Hydra sets up a composition for each. Only a config can add places to look."""
    if config_name or overrides:
        return _hydras_options(self, group_name, results_filter, config_name, overrides)
    return list(_listed(self, group_name, results_filter))


@functools.lru_cache(maxsize=None)
def _listed(loader: ConfigLoaderImpl, group: str, kind: ObjectType | None) -> list[str]:
    return loader.repository.get_group_options(group, kind)


def _get_mode(self: Hydra, config_name: str | None, overrides: list[str]) -> Any:
    """Hydra composes the whole config once just to read `hydra.mode`, which none of our files sets."""
    folders = [each.path for each in self.config_loader.get_sources() if each.provider not in ("hydra", "schema")]
    sets_hydras = any("hydra" in each and not re.match(r"hydra\.(run|sweep)\.dir=", each) for each in overrides)
    if folders == [str(CONF)] and not sets_hydras:
        return None
    return _hydras_get_mode(self, config_name, overrides)
