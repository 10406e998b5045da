"""The portable PopTorch in the SDK's place, noting each name and argument that our own code uses on it."""

import enum
import importlib.machinery
import inspect
import sys
import types

import torch
from real_api import excess

from ipu_core import backend, numerics
from ipu_core.portable import lightning, poptorch

_PORTABLE = ("ipu_core.portable.poptorch", "ipu_core.portable.lightning")
_OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop", "LAMB")
_GROUPS = ("Training", "Precision", "Distributed", "TensorLocations")


class WatchedSdk:
    def __init__(self, monkeypatch):
        self.used, self.excess = set(), set()
        self._patch = monkeypatch
        self._objects = {}  # Those that would be the SDK's, by id. They are held, so that no id is used again.
        sdk = self._namespace(poptorch, "")
        sdk.__spec__ = importlib.machinery.ModuleSpec("poptorch", None)
        monkeypatch.setitem(sys.modules, "poptorch", sdk)
        monkeypatch.setattr(poptorch, "ipuHardwareIsAvailable", lambda num_ipus=1: True)
        monkeypatch.setattr(backend, "ipu_strategy", lambda package: lightning.IPUStrategy)
        host_ops = numerics.library_path
        monkeypatch.setattr(backend, "_load_popart_ops", lambda: torch.ops.load_library(str(host_ops("custom_ops"))))
        for group in _GROUPS:
            self._watch(type(getattr(poptorch.Options(), group)), f"Options.{group}")
        for name in ("Options", "TensorLocationSettings", "DataLoader", "PoplarExecutor", "PipelinedExecution"):
            self._watch(getattr(poptorch, name), name)
        for name in _OPTIMIZERS:
            self._watch(getattr(poptorch.optim, name), "optim.Optimizer", made_by=f"optim.{name}")
        self._watch(lightning.IPUStrategy, "IPUStrategy")

    def _note(self, name, arguments=(), keywords=()):
        self.used.add(name)
        self.excess.update(excess(name, len(arguments), keywords))
        if name == "DataLoader" and keywords and keywords.get("async_options"):
            self._note("DataLoader.async_options", (), keywords["async_options"])

    def _noting(self, name, value):
        self._note(name)
        if not inspect.isroutine(value):
            return value

        def call(*arguments, **keywords):
            self._note(name, arguments, keywords)
            return value(*arguments, **keywords)

        return call

    def _namespace(self, real, prefix):
        def find(name):
            value = getattr(real, name)
            if not _is_ours(sys._getframe(1)):
                return value
            is_namespace = inspect.ismodule(value) or isinstance(value, enum.EnumMeta)
            value = self._noting(prefix + name, value)
            return self._namespace(value, f"{prefix}{name}.") if is_namespace else value

        namespace = types.ModuleType("poptorch")
        namespace.__getattr__ = find
        return namespace

    def _watch(self, kind, name, made_by=None):
        create, get, put = kind.__init__, kind.__getattribute__, kind.__setattr__

        def is_watched(instance, frame):
            # The planner runs the portable PopTorch beside the SDK, and must not take the SDK's objects for its own.
            is_planners = _on_portable() and frame.f_globals.get("__name__", "").startswith(_PORTABLE)
            is_own_method = frame.f_locals.get("self") is instance if is_planners else False
            return id(instance) in self._objects and (_is_ours(frame) or (is_planners and not is_own_method))

        def creating(instance, *arguments, **keywords):
            if not _on_portable():
                self._objects[id(instance)] = instance
                if _is_ours(sys._getframe(1)):
                    self._note(made_by or name, arguments, keywords)
            create(instance, *arguments, **keywords)

        def getting(instance, attribute):
            if attribute == "__class__" or not is_watched(instance, sys._getframe(1)):
                return get(instance, attribute)
            self._note(f"{name}.{attribute}")  # First, since `__getattr__` may be the one that has it.
            return self._noting(f"{name}.{attribute}", get(instance, attribute))

        def putting(instance, attribute, value):
            if is_watched(instance, sys._getframe(1)):
                self._note(f"{name}.{attribute}")
            put(instance, attribute, value)

        creating.__signature__ = inspect.signature(create)
        for method, watching in (("__init__", creating), ("__getattribute__", getting), ("__setattr__", putting)):
            self._patch.setattr(kind, method, watching)


def _on_portable():
    return backend.poptorch() is poptorch


def _is_ours(frame):
    module = frame.f_globals.get("__name__", "")
    return module.startswith("ipu_core.") and not module.startswith(_PORTABLE)
