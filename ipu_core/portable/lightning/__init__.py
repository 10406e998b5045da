"""`IPUStrategy` and the "ipu" accelerator for the real `pl.Trainer`, on the portable PopTorch.

Importing this package registers the accelerator. A Lightning batch is one call of a PopTorch executor, which
runs the whole of `training_step` with its backward pass and update.
"""

from typing import Any

import pytorch_lightning

from ._registration import register

__all__ = ["IPUAccelerator", "IPUPrecision", "IPUStrategy"]

_classes = register(pytorch_lightning)
IPUAccelerator: Any = _classes.accelerator
IPUPrecision: Any = _classes.precision
IPUStrategy: Any = _classes.strategy
