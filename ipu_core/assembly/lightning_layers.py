"""Finding the layers of a LightningModule that has no `layers`, so that it can be pipelined as it is."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterator

from torch import nn

from ipu_core.interfaces import Data
from ipu_core.models.structure import FOUND, Structure, size

from .lightning_module import rehearse

_LARGEST_SHARE = 1 / 4  # Of the weights. A module with more is taken apart, as an nn.Sequential is.


def find_layers(task: Any, data: Data, rows: int) -> None:
    """They are the parts with weights that training calls once, in that order. The last is the head."""
    model = task.model
    training, *others = [_calls(task, data, split, rows) for split in ("train", "val", "test") if task.step_for(split)]
    if not training:  # The step needs what a hook sets up.
        training.update(each for each in model.modules() if type(each).forward is not nn.Module.forward)
    once = [each for each, count in training.items() if count == 1 and all(x[each] <= 1 for x in others)]
    parts = set(_parts(model, set(once), size(model) * _LARGEST_SHARE))
    found = [each for each in once if each in parts]
    if len(found) > 1:
        FOUND[model] = Structure(found[:-1], found[-1])


def _calls(task: Any, data: Data, split: str, rows: int) -> collections.Counter[nn.Module]:
    """In the order of the first calls. Empty if the step cannot be traced yet."""
    calls: list[nn.Module] = []
    hook = nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: calls.append(module))
    with hook, contextlib.suppress(Exception):  # Its faults are reported later.
        rehearse(task, data, split, rows)
        return collections.Counter(calls)
    return collections.Counter()


def _parts(module: nn.Module, once: set[nn.Module], largest: float) -> Iterator[nn.Module]:
    for child in (each for each in module.children() if size(each)):
        inner = list(_parts(child, once, largest))
        is_taken_apart = inner and (size(child) > largest or isinstance(child, nn.Sequential))
        yield from [child] if child in once and not is_taken_apart else inner
