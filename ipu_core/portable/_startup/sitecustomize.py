"""Python imports this as it starts. It installs the stand-ins, and then gives way to any module that it hides."""

import importlib.machinery
import importlib.util
import os
import sys


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 8):  # noqa: UP036  A program may start any Python.
        # By its location, since a checkout need not be on the program's import path.
        package = os.path.dirname(os.path.dirname(here))
        if "ipu_core" not in sys.modules:
            _execute(importlib.util.spec_from_file_location("ipu_core", os.path.join(package, "__init__.py")))
        importlib.import_module("ipu_core.portable.stand_ins").install_in_this_process()
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))


if __name__ == "sitecustomize":
    _start()
