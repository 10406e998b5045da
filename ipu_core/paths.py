"""Where the package's own files and its cache are."""

from __future__ import annotations

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped_folder(name: str) -> Path:
    """`conf` or `ops`: inside the package when it is installed, and beside it in a checkout."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def cache_dir() -> Path:
    if os.environ.get("IPU_CORE_CACHE"):
        return Path(os.environ["IPU_CORE_CACHE"]).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ipu-core"
