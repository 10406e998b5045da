"""Asking a LightningDataModule, or a LightningModule, for its loaders.

This module imports no ML framework, since the processes that decode images load it.
"""

from __future__ import annotations

import importlib
import logging
import sys
import warnings
from typing import Any, Callable

from ipu_core import processes
from ipu_core.config import Config, InputError


def own(config: Config, build_model: Callable[[], Any]) -> Any:
    """`data=own`: a second instance of the model, since the one that trains is built after the data."""
    model = None if config.model.is_ours else build_model()
    if package_of(type(model)) is None:
        raise InputError(f"data=own needs a LightningModule with train_dataloader, unlike {config.model}.")
    return model


def package_of(kind: Any) -> Any:
    """The Lightning package of which `kind` is a DataModule or module class, or None."""
    for package in filter(None, map(sys.modules.get, ("pytorch_lightning", "lightning.pytorch"))):
        if isinstance(kind, type) and issubclass(kind, (package.LightningDataModule, package.LightningModule)):
            return package
    return None


def is_datamodule(owner: Any) -> bool:
    package = package_of(type(owner))
    return package is not None and isinstance(owner, package.LightningDataModule)


def loaders_of(owner: Any, config: Config) -> tuple[Any, Any, Any]:
    """For training, validation and the test, with None for any that it lacks."""
    from .generators import undisturbed

    package = package_of(type(owner))
    helpers = importlib.import_module(f"{package.__name__}.utilities.model_helpers")

    def defines(hook: str) -> bool:
        return helpers.is_overridden(hook, owner)

    if not defines("train_dataloader"):
        raise InputError(f"{type(owner).__name__} has no train_dataloader. Give it one, or choose other data.")
    owner.trainer = _quiet_trainer(package, config)
    if is_datamodule(owner):
        owner.trainer.datamodule = owner
    group = processes.current()
    if (group.local_rank if getattr(owner, "prepare_data_per_node", True) else group.rank) == 0:
        with undisturbed():  # `setup` must draw the same in every process, and whether or not files were there.
            owner.prepare_data()
    group.barrier()
    owner.setup(stage="fit")
    train, val = owner.train_dataloader(), owner.val_dataloader() if defines("val_dataloader") else None
    if not defines("test_dataloader"):
        return train, val, None
    owner.setup(stage="test")
    return train, val, owner.test_dataloader()


def _quiet_trainer(package: Any, config: Config) -> Any:
    """For hooks that read `self.trainer`. Its world is one process, since the run shares the samples out itself."""
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return package.Trainer(
                accelerator="cpu",
                devices=1,
                plugins=[environments.LightningEnvironment()],
                max_epochs=config.epochs,
                max_steps=config.max_steps or -1,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
    finally:
        logging.disable(before)
