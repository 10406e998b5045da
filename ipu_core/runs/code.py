"""Which version of the user's own code a run used, and what has changed since."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any, Iterator, Mapping

from ipu_core.config import Config
from ipu_core.config.printing import printable

from .checkpoints import PROGRESS
from .saved import SavedRun, foreign_targets

# Libraries that live outside site-packages: a checkout of ours, the SDK's, and one that torch generates.
_LIBRARIES = {"ipu_core", "poptorch", "popart", "popdist", "poplar", "pva", "pvti", "_remote_module_non_scriptable"}

_log = logging.getLogger(__name__)


def own_files() -> dict[str, tuple[Path, str]]:
    """The path and hash of each imported module that is not an installed library's, by a name such as `nets/vit.py`."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    return {found[0]: found[1:] for found in map(_own_file, modules) if found}


@functools.lru_cache(maxsize=None)
def _own_file(module: ModuleType) -> tuple[str, Path, str] | None:
    """Cached, so that an edit after the import does not pass for the code that is running."""
    spec = object.__getattribute__(module, "__dict__").get("__spec__")  # A lazy module must not load.
    if not getattr(spec, "has_location", False) or spec.name.partition(".")[0] in _LIBRARIES:
        return None
    is_installed = spec.origin.startswith(_standard_library()) or re.search("/(site|dist)-packages/", spec.origin)
    if is_installed or not os.path.isfile(spec.origin):
        return None
    path = Path(os.path.abspath(spec.origin))
    depth = spec.name.count(".") + 1 + (path.stem == "__init__")
    return "/".join(path.parts[-depth:]), path, _hash(path.read_bytes())


@functools.lru_cache(maxsize=None)
def _standard_library() -> str:
    return os.path.join(sysconfig.get_path("stdlib"), "")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def describe_code(config: Config) -> dict[str, Any] | None:
    """The summary's `code`. None if the run uses none of the user's."""
    files = own_files() if foreign_targets(config) else {}
    if not files:
        return None
    paths = [path for path, _ in files.values()]
    named = [each.partition("=")[2].partition(".")[0] for each in foreign_targets(config)]
    targets = [path for top in named for name, (path, _) in files.items() if Path(Path(name).parts[0]).stem == top]
    return with_later_imports({"hash": None, "files": {}, **_git_state((targets or paths)[0].parent, paths)})


def with_later_imports(code: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A module may be first imported in the middle of a run."""
    if code is None:
        return None
    files = {name: digest for name, (_, digest) in sorted(own_files().items())}
    return {**code, "hash": _hash(json.dumps(files).encode()), "files": files}


def _git_state(folder: Path, files: list[Path]) -> dict[str, Any]:
    """Dirty means that a tracked file has changed, or that one of `files` is in the repository but untracked."""

    def git(*arguments: str | Path) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True, timeout=30).stdout).strip()

    try:
        root, commit = git("rev-parse", "--show-toplevel", "HEAD").rsplit("\n", 1)
        inside = [each for each in map(Path.resolve, files) if Path(root) in each.parents]
        untracked = inside and git("ls-files", "--others", "--", *inside)
        return {"commit": commit, "dirty": bool(untracked or git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, subprocess.SubprocessError):  # No git, no repository, or no commit yet.
        return {"commit": None, "dirty": None}


def recorded_code(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a summary or a checkpoint. Empty if it has none."""
    code = record.get("code")
    return code if isinstance(code, dict) and isinstance(code.get("files"), dict) else {}


def code_at(run: SavedRun, source: Path) -> dict[str, Any]:
    """What trained the weights at `source`, which is a checkpoint's folder or the run's final file."""
    return recorded_code(json.loads((source / PROGRESS).read_bytes()) if source.is_dir() else run.summary)


def changed_files(code: Mapping[str, Any]) -> list[str]:
    """Call it after the user's code has been imported. A file that is gone shows as a change in its importer."""
    loaded, changed = own_files(), []
    for name, recorded in code.get("files", {}).items():
        on_path = (Path(folder, name) for folder in sys.path if os.path.isfile(os.path.join(folder, name)))
        with contextlib.suppress(StopIteration, OSError):
            if recorded != (loaded[name][1] if name in loaded else _hash(next(on_path).read_bytes())):
                changed.append(name)
    return changed


def describe_change(code: Mapping[str, Any]) -> list[str]:
    """A sentence that names the changed files, if there are any."""
    changed = ", ".join(changed_files(code))
    commit = f" It ran at commit {str(code['commit'])[:12]}" if code.get("commit") else ""
    commit += commit and (", with uncommitted changes." if code.get("dirty") else ".")
    return [printable(f"Your code has changed since this run trained: {changed}.{commit}")] if changed else []


@contextlib.contextmanager
def warning_of_changes(code: Mapping[str, Any]) -> Iterator[None]:
    """Around a use of a run's weights. It also warns after an error, which the change may explain."""
    try:
        yield
    finally:
        for each in describe_change(code):
            _log.warning(f"Warning: {each} Its weights are used with the code as it is now.")
