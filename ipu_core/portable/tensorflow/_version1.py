"""Giving a program that was written for Graphcore's TensorFlow 1.15 that version's behaviour."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import sysconfig
import traceback
from types import ModuleType
from typing import Any, Iterable

import tensorflow as tf

_VARIABLE = "IPU_CORE_TENSORFLOW_VERSION"
_SESSIONS = {"Session", "InteractiveSession", "MonitoredSession", "MonitoredTrainingSession"}
_ONLY_FOR_VERSION_2 = {"IPUStrategy", "IPUStrategyV1", "enable_v2_behavior", "enable_eager_execution"}
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
)


def follow_the_program() -> None:
    """Called as the program imports `ipu`. The evidence is the source of the files that are doing so."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_the_users(frame.f_code.co_filename)]
    version = os.environ.get(_VARIABLE)
    if version not in (None, "1", "2"):
        raise ValueError(f"{_VARIABLE} must be 1 or 2, not {version!r}.")
    sources = ("".join(linecache.getlines(path)) for path in {frame.f_code.co_filename for frame in frames})
    if version == "1" or (version is None and is_for_version_1(sources)):
        tf.compat.v1.disable_v2_behavior()
        _show_version_1([frame.f_globals for frame in frames])


def is_for_version_1(sources: Iterable[str]) -> bool:
    """Whether they open a session through their `tf`, not `tf.compat.v1`, and use nothing meant for version 2."""
    opens_a_session = False
    for source in sources:
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:  # A notebook's cell, say.
            continue
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        names = {node.attr for node in attributes} | {node.id for node in nodes if isinstance(node, ast.Name)}
        if names & _ONLY_FOR_VERSION_2:
            return False
        opens_a_session |= any(node.attr in _SESSIONS and _is_tf(node.value) for node in attributes)
    return opens_a_session


def _is_tf(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute) and node.attr == "train":
        node = node.value
    return isinstance(node, ast.Name) and node.id in ("tf", "tensorflow")


def _is_the_users(path: str) -> bool:
    return not path.startswith(("<frozen", *_LIBRARIES))


class _Version1(ModuleType):
    """`tensorflow` as 1.15 had it. Libraries reach version 2 through `compat`."""

    def __getattr__(self, name: str) -> Any:
        is_old = name != "compat" and not name.startswith("_") and hasattr(tf.compat.v1, name)
        return getattr(tf.compat.v1 if is_old else tf, name)


def _show_version_1(importers: list[dict[str, Any]]) -> None:
    """Make `import tensorflow as tf` give the old names, also where the program has already run that line."""
    old = sys.modules["tensorflow"] = _Version1("tensorflow")
    old.__spec__ = tf.__spec__
    loaded = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    for names in (*importers, *(each for each in loaded if _is_the_users(each.get("__file__") or "<frozen"))):
        names.update({name: old for name, value in names.items() if value is tf})
