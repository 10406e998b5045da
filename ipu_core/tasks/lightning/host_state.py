"""What Lightning's side of a run keeps on the host, as tensors for a checkpoint. Loading it runs no code."""

from __future__ import annotations

import collections
import copy
import json
import logging
import types
import zlib
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import MetricCollection

from ipu_core import backend
from ipu_core.lightning_objects import package_of

from .host_calls import metrics_in
from .logged import Logged

PREFIX = "lightning/"
_OUTLINE = f"{PREFIX}outline"  # JSON, which names the other tensors.
_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()

_log = logging.getLogger(__name__)


class HostState:
    """Make it before the fit: of the module's attributes, only those that have changed since are saved."""

    def __init__(self, trainer: Any, module: Any, logged: Logged | None, has_own_rates: bool) -> None:
        self._trainer, self._module, self._logged, self._has_own_rates = trainer, module, logged, has_own_rates
        self._lightnings = set(vars(package_of(type(module)).LightningModule()))
        self._first = {name: (value, _mark(value)) for name, value in vars(module).items()}

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        outline = json.dumps(_packed(self._values(changed_only=True), tensors)).encode()
        return {**tensors, _OUTLINE: torch.frombuffer(bytearray(outline), dtype=torch.uint8)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        trainer, outline = self._trainer, json.loads(tensors[_OUTLINE].numpy().tobytes())
        state = _unpacked(outline, tensors, self._values(changed_only=False))
        vars(self._module).update(state["attributes"])
        for name, metric in metrics_in(self._module).items():
            vars(metric).update(state["metrics"].get(name, {}), _computed=None)
        if self._logged:
            self._logged.load_state_dict(state["logged"])
        trainer.callback_metrics.update(state["callback_metrics"])
        for callback in trainer.callbacks:
            if state["callbacks"].get(callback.state_key):
                callback.load_state_dict(state["callbacks"][callback.state_key])
        for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"]):
            config.scheduler.load_state_dict(saved)
        for group, saved in zip(trainer.optimizers[0].param_groups, state["groups"] if self._has_own_rates else ()):
            group.update(saved)

    def _without_weights(self, value: Any) -> Any:
        """In a list of the module's weights, a saved copy would take the place of the weight, and stand still."""
        weights = {*map(id, self._module.parameters())}
        return tree_map_only(Tensor, lambda x: object() if id(x) in weights or backend.is_absent(x) else x, value)

    def _values(self, changed_only: bool) -> dict[str, Any]:
        trainer, attributes, metrics = self._trainer, {}, metrics_in(self._module)
        for name, value in vars(self._module).items():
            is_same = name in self._first and self._first[name][1] == _mark(value)
            if name not in self._lightnings and not callable(value) and not (changed_only and is_same):
                attributes[name] = self._without_weights(value) if changed_only else value
        for collection in (each for each in metrics.values() if isinstance(each, MetricCollection)):
            collection.values(copy_state=False)  # Brings members that share a state up to date.
        groups = trainer.optimizers[0].param_groups if self._has_own_rates else ()
        return {
            "attributes": attributes,
            "metrics": {
                name: {**each.metric_state, "_update_count": each.update_count}
                for name, each in metrics.items()
                if not isinstance(each, MetricCollection)
            },
            "logged": self._logged.state_dict() if self._logged else {},
            "callback_metrics": dict(trainer.callback_metrics),
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
        }


def _mark(value: Any) -> Any:
    """Differs once the value has changed."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, (list, dict, collections.deque)):
        return [*map(_mark, value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, _PLAIN) else _mark(vars(value)) if _is_meter(value) else id(value)


def _is_meter(value: Any) -> bool:
    """An object that holds only numbers, such as a running mean."""
    fields = (
        () if callable(value) or isinstance(value, torch.optim.Optimizer) else getattr(value, "__dict__", {}).values()
    )
    return bool(fields) and all(isinstance(each, (*_PLAIN, Tensor, np.ndarray, np.generic)) for each in fields)


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    is_array = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "bif"
    if isinstance(value, Tensor) or is_array:
        key = f"{PREFIX}{len(tensors)}"
        tensors[key] = torch.tensor(value) if is_array else value.detach().clone(memory_format=torch.contiguous_format)
        return {"array" if is_array else "tensor": key}
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_packed(key, tensors), _packed(each, tensors)] for key, each in value.items()]}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [_packed(each, tensors) for each in value]}
    if isinstance(value, collections.deque):
        return {"deque": _packed((list(value), value.maxlen), tensors)}
    if _is_meter(value):
        return {"fields": _packed(vars(value), tensors)}
    return {"object": type(value).__name__}


def _unpacked(packed: Any, tensors: Mapping[str, Tensor], fresh: Any = _ABSENT) -> Any:
    """`fresh` is what this run has in the same place. It stands in for a function or other object."""
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("tensor", "array"):
        return tensors[content].clone() if kind == "tensor" else tensors[content].numpy().copy()[()]
    if kind == "dict":
        known = fresh if isinstance(fresh, dict) else {}
        pairs = [(_unpacked(key, tensors), each) for key, each in content]
        result = copy.copy(known)  # So that a Counter or defaultdict stays one.
        result.clear()
        dict.update(result, {key: _unpacked(each, tensors, known.get(key, _ABSENT)) for key, each in pairs})
        return result
    if kind in ("list", "tuple"):
        known = dict(enumerate(fresh)) if isinstance(fresh, (list, tuple)) else {}
        items = [_unpacked(each, tensors, known.get(place, _ABSENT)) for place, each in enumerate(content)]
        return items if kind == "list" else tuple(items)
    if kind == "deque":
        return collections.deque(*_unpacked(content, tensors))
    if kind == "fields":  # If a hook makes the object, it is filled once that has run.
        fresh = types.SimpleNamespace() if fresh is _ABSENT or fresh is None else fresh
        vars(fresh).update(_unpacked(content, tensors))
        return fresh
    if fresh is _ABSENT or fresh is None:
        _log.warning(f"Warning: a checkpoint cannot hold the {content} that the module or a callback kept. It is None.")
        return None
    return fresh
