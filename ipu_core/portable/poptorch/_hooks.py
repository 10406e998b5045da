"""Global callbacks around each compilation."""

from __future__ import annotations

from collections import OrderedDict
from typing import Callable

from torch.utils.hooks import RemovableHandle

from ._strict.hooks import as_while_tracing
from .options import Options

Hook = Callable[[], object]

before_compile: OrderedDict[int, Hook] = OrderedDict()
after_compile: OrderedDict[int, Hook] = OrderedDict()


def registerPreCompileHook(hook: Hook) -> RemovableHandle:
    return _register(before_compile, hook)


def registerPostCompileHook(hook: Hook) -> RemovableHandle:
    return _register(after_compile, hook)


def run(hooks: OrderedDict[int, Hook], options: Options) -> None:
    for hook in list(hooks.values()):
        with as_while_tracing(options):
            hook()


def _register(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"A compile hook must be callable, but got {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
