"""Which settings a resumed run may change."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator

from .errors import InputError
from .parse import spell
from .schema import Config

PROCESS_COUNTS = ("processes", "ipu.stage_processes")  # They change no more than the order of float32 sums.
# A key, or the start of one. The others decide the shape of the saved state, or the place in the data.
_CHANGEABLE = (
    "epochs", "max_steps", "device", "distributed", "mixup_alpha", "checkpoint.", "logger.", "require.", "schedule.",
    "optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps", "optimizer.max_grad_norm",
    "data.root", "data.csv", "data.val_csv", "data.workers", "ipu.async_loading", "ipu.executable_cache",
    "ipu.memory_proportion", "ipu.optimizer_state", "ipu.optimizer_sharding", "ipu.chip", "ipu.report", "ipu.strict",
    "callbacks.", "data.val_file", "data.test_file", "data.test_csv", "data.use_test",
    "monitor", "early_stopping.", "evaluation.", *PROCESS_COUNTS,
)  # fmt: skip


def changes_on_resume(before: Config, after: Config) -> dict[str, list[Any]]:
    """Each changed key's old and new value, or an `InputError` that names those which may not change."""
    old, new = dict(flatten(before)), dict(flatten(after))
    changes = {key: [old.get(key), new.get(key)] for key in {**old, **new} if old.get(key) != new.get(key)}
    refused = [key for key in changes if not key.startswith(_CHANGEABLE)]
    if refused:
        raise InputError(
            *(
                f"{key} cannot change on resume, from {spell(changes[key][0])} to {spell(changes[key][1])}."
                for key in refused
            ),
            "To start a new run from this one's weights, train with weights_from=RUN.",
        )
    return changes


def flatten(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if "component" in field.metadata or "components" in field.metadata:
            for component in value if "components" in field.metadata else [value]:
                values = {"_target_": component.target, **component.arguments}
                yield from ((f"{component.group}.{name}", each) for name, each in values.items())
        elif dataclasses.is_dataclass(value):
            yield from flatten(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value
