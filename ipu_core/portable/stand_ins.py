"""Making the portable implementations importable under the names of the modules that they stand in for.

Every Python process under `ipu-core run` imports this as it starts, so it imports next to nothing itself.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

__all__ = ["install"]


class _Entry(NamedTuple):
    ours: str  # A module. One that starts with a dot is in this package.
    unless: str | None = None  # A module of the SDK whose presence turns the entry off.


_TENSORFLOW_IPU = "tensorflow.python.ipu"
# Keras 2 is loaded under each of these names.
_KERAS = ("tf_keras", "tf_keras.api._v1.keras", "tf_keras.api._v2.keras", "tensorflow.keras")

# A name, and every name below it, is ours wherever no real module has it.
_MODULES = {
    "poptorch": _Entry(".poptorch"),
    "popart": _Entry(".popart", unless="poptorch"),
    "popdist": _Entry(".popdist", unless="poptorch"),
    "horovod": _Entry(".horovod"),
    "lightning_graphcore": _Entry(".lightning.graphcore", unless="poptorch"),
    "lightning": _Entry(".lightning.unified"),
    "lightning.pytorch": _Entry("pytorch_lightning"),
    "lightning.fabric": _Entry("lightning_fabric"),
    _TENSORFLOW_IPU: _Entry(".tensorflow.ipu"),
    "ipu_tensorflow_addons": _Entry(".tensorflow.addons", unless=_TENSORFLOW_IPU),
    "ipu_tensorflow_addons.keras.layers": _Entry(".tensorflow.addons.layers", unless=_TENSORFLOW_IPU),
    "keras.optimizer_v2": _Entry("tf_keras.src.optimizers.legacy", unless=_TENSORFLOW_IPU),  # Keras 2.6's place.
    **{f"{name}.ipu": _Entry(".tensorflow.ipu.keras", unless=_TENSORFLOW_IPU) for name in ("keras", *_KERAS)},
}
# Once the real module of that name has been imported, it is passed to the `extend` function of ours.
_EXTENSIONS = {
    "poptorch": _Entry(".poptorch._as_stand_in", unless="poptorch"),
    "pytorch_lightning": _Entry(".lightning._names", unless="poptorch"),
    "lightning.pytorch": _Entry(".lightning._names", unless="poptorch"),
    **dict.fromkeys(
        ("tensorflow", _TENSORFLOW_IPU, *_KERAS, *(f"{name}.optimizers" for name in _KERAS)),
        _Entry(".tensorflow._names", unless=_TENSORFLOW_IPU),
    ),
}


def install() -> None:
    """Let `import poptorch` and the like work without the SDK, here and in every Python process started from here."""
    os.environ["PYTHONPATH"] = python_path()
    install_in_this_process()


def install_in_this_process() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for name in _EXTENSIONS:
            if name in sys.modules and _applies(_EXTENSIONS[name]):
                _extend(name)


def python_path() -> str:
    """The `PYTHONPATH` under which a new process has the stand-ins."""
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
    current = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.pathsep.join([startup, *(entry for entry in current if entry != startup)])


class _Finder:
    """It goes first, or Python would load our submodules a second time under their other names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if parent in _aliases:
            ours = _MODULES[name].ours if name in _MODULES else f"{_aliases[parent]}.{child}"
            return _alias_spec(name, ours)
        if name in ("tensorflow", "keras") and _choose_keras_2() and name == "keras":
            return ModuleSpec(name, _Alias("tf_keras"), origin="tf_keras", is_package=True)  # type: ignore[arg-type]
        if name not in _MODULES and name not in _EXTENSIONS:
            return None
        real = _real_spec(name, path)
        if real and name in _EXTENSIONS and _applies(_EXTENSIONS[name]):
            real.loader = _Extending(real.loader)  # type: ignore[assignment]
        elif not real and name in _MODULES and _applies(_MODULES[name]):
            return _alias_spec(name, _MODULES[name].ours)
        return real


class _Alias:
    def __init__(self, ours: str) -> None:
        self._ours = ours

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Python hands out whatever is left in `sys.modules`, so both names are the very same module.
        name = module.__name__
        _aliases[name] = self._ours
        sys.modules[name] = importlib.import_module(self._ours, __package__)
        if name in (_TENSORFLOW_IPU, "poptorch"):
            _extend(name)


class _Extending:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _extend(name)


_FINDER = _Finder()
_aliases: dict[str, str] = {}  # The names that have been imported as stand-ins, each with our module's.


def _alias_spec(name: str, ours: str) -> ModuleSpec | None:
    from importlib.util import find_spec

    # Looking for a module imports its parent, so the table's own are taken on trust.
    if name not in _MODULES and ours not in sys.modules and find_spec(ours, __package__) is None:
        return None
    return ModuleSpec(name, _Alias(ours), origin=f"ipu-core's stand-in for {name}", is_package=True)  # type: ignore[arg-type]


def _real_spec(name: str, path: Any = None) -> ModuleSpec | None:
    """A folder without an `__init__.py`, such as one of examples named `popart`, is not the real module."""
    specs = (each.find_spec(name, path) for each in sys.meta_path if each is not _FINDER and hasattr(each, "find_spec"))
    return next((spec for spec in specs if spec and spec.origin), None)


def _applies(entry: _Entry) -> bool:
    return entry.unless is None or entry.unless in _aliases or not is_installed(entry.unless)


def is_installed(name: str) -> bool:
    """Without importing its parents."""
    spec, parts = None, name.split(".")
    for depth in range(len(parts)):
        spec = _real_spec(".".join(parts[: depth + 1]), spec and (spec.submodule_search_locations or []))
        if spec is None:
            return False
    return True


def _choose_keras_2() -> bool:
    """Graphcore's TensorFlow had Keras 2, so `keras` and `tf.keras` are tf-keras, unless it is too late or unwanted."""
    if "tensorflow" not in sys.modules and is_installed("tf_keras") and not is_installed(_TENSORFLOW_IPU):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True") and is_installed("tf_keras")


def _extend(name: str) -> None:
    importlib.import_module(_EXTENSIONS[name].ours, __package__).extend(sys.modules[name])
