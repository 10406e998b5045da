"""The folder that a user runs from: its conf/ lies over ours, and its modules can be imported."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import sys
from pathlib import Path
from typing import ClassVar, Iterator, Sequence

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from . import Config, hydra_limits
from .groups import CONF


class _Overlay(SearchPathPlugin):
    """Hydra's own ways of adding a folder put it last, where it loses to our files of the same name."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # A folder named by --config-path, such as a run's, takes the place of ours and stays first.
        is_ours = any(each.provider == "main" and each.path == str(CONF) for each in search_path.get_path())
        for folder in self.folders:
            if is_ours:
                search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
            else:
                search_path.append("user", f"file://{folder}")


@contextlib.contextmanager
def overlaid_conf(arguments: Sequence[str] = ()) -> Iterator[list[Path]]:
    """While this lasts, Hydra looks in any --config-dir, then in ./conf, then in ours. Gives the first two.

    What it reads is held to our limits.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?")
    parser.add_argument("--cfg", "-c", nargs="?")  # Else -c is read as short for -cd.
    named = parser.parse_known_args(arguments)[0].config_dir
    folders = dict.fromkeys(Path(name).resolve() for name in (named, "conf") if name)
    _Overlay.folders = [folder for folder in folders if folder.is_dir() and folder != CONF]
    Plugins.instance().register(_Overlay)
    try:
        with hydra_limits.applied(arguments):
            yield _Overlay.folders
    finally:
        _Overlay.folders = []


@contextlib.contextmanager
def importing_from(folder: str, config: Config) -> Iterator[None]:
    """As `python -m` would, but only for a config that names someone else's code."""
    if all(each.is_ours for each in config.components):
        yield
        return
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
