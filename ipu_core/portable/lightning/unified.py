"""The `lightning` package, where only `pytorch_lightning` is installed. They are the same code."""

import lightning_fabric as fabric
import pytorch_lightning as pytorch
from lightning_fabric import Fabric, seed_everything
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer, __version__

__all__ = [
    "Callback",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Trainer",
    "__version__",
    "fabric",
    "pytorch",
    "seed_everything",
]
__path__: "list[str]" = []  # So that Python looks for `lightning.pytorch`.
