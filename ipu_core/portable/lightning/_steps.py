"""Turning a LightningModule's steps, batches and loaders into what an executor takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils import data

from .. import poptorch
from ..poptorch._nested import map_children

_LOADER_SETTINGS = ("num_workers", "collate_fn", "worker_init_fn", "generator", "timeout", "multiprocessing_context")


class Steps(nn.Module):
    """Makes a step of a LightningModule the `forward` that PopTorch compiles."""

    def __init__(self, module: nn.Module, refusal: type[Exception]) -> None:
        super().__init__()
        self.module = module
        self._refusal = refusal

    def forward(self, step: str, *args: Any) -> Any:
        attributes = vars(self.module)
        before = {"log": attributes["log"]} if "log" in attributes else {}
        attributes["log"] = self._refuse_logging
        try:
            result = getattr(self.module, step)(*args)
        finally:
            del attributes["log"]
            attributes.update(before)
        if result is None and step == "training_step":
            raise self._refusal("training_step must return its loss on an IPU: it cannot skip a batch.")
        return result

    def _refuse_logging(self, *args: Any, **kwargs: Any) -> None:
        raise self._refusal(
            "self.log cannot be used inside a step, which an IPU runs only once. Return the value, and log it "
            "from a hook such as on_train_batch_end."
        )


def as_device_input(value: Any, micro_batches: int, half: bool) -> Any:
    """Lists become tuples, and a number, such as `batch_idx`, one copy for each micro batch."""
    if isinstance(value, (int, float)):
        value = torch.full((micro_batches,), value)
    if isinstance(value, torch.Tensor):
        return value.half() if half and value.is_floating_point() else value
    if isinstance(value, (dict, list, tuple)):
        plain = dict(value) if isinstance(value, dict) else value if hasattr(value, "_fields") else tuple(value)
        return map_children(lambda child: as_device_input(child, micro_batches, half), plain)
    return value


def has_own_batch_sampler(loader: data.DataLoader) -> bool:
    return loader.batch_sampler is not None and type(loader.batch_sampler) is not data.BatchSampler


def rebuilt(loader: data.DataLoader, options: poptorch.Options) -> poptorch.DataLoader:
    """The loader's batches become micro batches."""
    arguments = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
    batches: Any = loader.batch_sampler
    if has_own_batch_sampler(loader):
        arguments["batch_sampler"] = batches
    else:
        arguments["batch_size"] = None if batches is None else batches.batch_size
        arguments["drop_last"] = batches is not None
        if not isinstance(loader.dataset, data.IterableDataset):
            arguments["sampler"] = (loader if batches is None else batches).sampler
    return poptorch.DataLoader(options, loader.dataset, **arguments)
