"""Work that Hydra 1.3 does at every start and that cannot change its answer. It has no setting for any of it."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Iterator

from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore

from ipu_core.config.groups import CONF

_hydras_get_mode, _hydras_listing = Hydra.get_mode, Hydra.list_all_config_groups


@contextlib.contextmanager
def taken() -> Iterator[None]:
    # Each composition, and each listing of a group, copies the whole store: over a hundred times for --help.
    # The copies are only read, and the store copies each config that it hands out.
    ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]
    # --help walks all the groups twice.
    Hydra.list_all_config_groups = functools.lru_cache(_hydras_listing)  # type: ignore[method-assign]
    Hydra.get_mode = _get_mode  # type: ignore[method-assign]
    try:
        yield
    finally:
        del ConfigStore.__deepcopy__  # type: ignore[attr-defined]
        Hydra.get_mode, Hydra.list_all_config_groups = _hydras_get_mode, _hydras_listing  # type: ignore[method-assign]


def _get_mode(self: Hydra, config_name: str | None, overrides: list[str]) -> Any:
    """Hydra composes the whole config once just to read `hydra.mode`, which none of our files sets."""
    folders = [each.path for each in self.config_loader.get_sources() if each.provider not in ("hydra", "schema")]
    sets_hydras = any("hydra" in each and not re.match(r"hydra\.(run|sweep)\.dir=", each) for each in overrides)
    if folders == [str(CONF)] and not sets_hydras:
        return None
    return _hydras_get_mode(self, config_name, overrides)
