"""Keras under `IPUStrategy`. Its own `fit`, `evaluate` and `predict` run, with our data handler and step functions."""

from __future__ import annotations

import sys


def extend_keras() -> None:
    """Extends whichever Keras has been imported. A model that has nothing to do with an IPU stays as it was."""
    from . import patches

    if "tf_keras" in sys.modules:
        patches.extend_keras_2()
    if getattr(sys.modules.get("keras"), "__version__", "").startswith("3."):
        patches.refuse_keras_3()
