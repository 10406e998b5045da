"""A user's whole LightningModule as the task. This file and `trainer` import neither Lightning nor torchmetrics."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any, Iterator

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")  # Copies of each other, whose classes do not mix.


def package_of(kind: Any, base: str = "LightningModule") -> Any:
    """The Lightning package from whose `base` the class derives, or None."""
    loaded = (sys.modules[name] for name in _PACKAGES if name in sys.modules)
    return next((each for each in loaded if isinstance(kind, type) and issubclass(kind, getattr(each, base))), None)


def defines(owner: Any, hook: str, base: str = "LightningModule") -> bool:
    """Whether `owner`, an object or its class, derives from Lightning's `base` and has its own version of the hook."""
    kind = owner if isinstance(owner, type) else type(owner)
    package = package_of(kind, base)
    return bool(package) and getattr(kind, hook, None) is not getattr(getattr(package, base), hook, None)


def takes_image_sizes(kind: Any) -> bool:
    """Whether a module of this class could also serve as a plain image classifier."""
    return {"channels", "image_size", "classes"} <= set(inspect.signature(kind).parameters) and defines(kind, "forward")


@contextlib.contextmanager
def replacing(owner: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes for the block, without any `__setattr__`."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(before)
