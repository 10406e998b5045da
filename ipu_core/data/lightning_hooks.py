"""Asking a LightningDataModule, or a LightningModule, for its loaders.

This module imports no ML framework, since the processes that decode images load it.
"""

from __future__ import annotations

from typing import Any, Callable

from ipu_core import processes
from ipu_core.config import Config, InputError
from ipu_core.lightning_objects import attach_stand_in, defines, package_of


def own(config: Config, build_model: Callable[[], Any]) -> Any:
    """`data=own`: a second instance of the model, since the one that trains is built after the data."""
    model = None if config.model.is_ours else build_model()
    if package_of(type(model)) is None:
        raise InputError(f"data=own needs a LightningModule with train_dataloader, unlike {config.model}.")
    return model


def loaders_of(owner: Any, config: Config) -> tuple[Any, Any, Any]:
    """For training, validation and the test, with None for any that it lacks."""
    from .generators import undisturbed

    is_module = package_of(type(owner)) is not None

    def has(hook: str) -> bool:  # `from_datasets` puts them on the instance.
        return hook in vars(owner) or defines(owner, hook, "LightningModule" if is_module else "LightningDataModule")

    if not has("train_dataloader"):
        raise InputError(f"{type(owner).__name__} has no train_dataloader. Give it one, or choose other data.")
    attach_stand_in(owner, None if is_module else owner, config)
    group = processes.current()
    if (group.local_rank if getattr(owner, "prepare_data_per_node", True) else group.rank) == 0:
        with undisturbed():  # `setup` must draw the same in every process, and whether or not files were there.
            owner.prepare_data()
    group.barrier()
    owner.setup(stage="fit")
    train, val = owner.train_dataloader(), owner.val_dataloader() if has("val_dataloader") else None
    if not has("test_dataloader"):
        return train, val, None
    owner.setup(stage="test")
    return train, val, owner.test_dataloader()
