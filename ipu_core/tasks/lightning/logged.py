"""`self.log` on the host, with Lightning's rules. Lightning's own totals cannot be saved in the middle of an epoch."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any, Mapping

import torch
from torchmetrics import Metric

from ipu_core.config import InputError

from .host_calls import metrics_in

RETURNED = "returned"  # Stands for the hook, where a step returned the value and did not log it.
_STEPS = ("training_step", "validation_step", "test_step", RETURNED)
_BY_STEP = ("training_step", "on_train_batch_start", "on_train_batch_end")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SPLIT_IN_NAME = re.compile(rf"^({'|'.join(_SPLITS)})[_/]|[_/](train|val|test)$")


@dataclasses.dataclass
class _Total:
    reduction: str
    on_step: bool = False
    on_epoch: bool = False
    value: float = math.nan
    weight: float = 0.0
    metric: Any = None  # A torchmetrics object, which keeps its own total.

    def add(self, value: float, weight: float) -> None:
        if not weight:
            return
        value *= weight if self.reduction == "mean" else 1
        if self.weight and self.reduction in ("max", "min"):
            value = {"max": max, "min": min}[self.reduction](value, self.value)
        elif self.weight:
            value += self.value
        self.value, self.weight = value, self.weight + weight

    def result(self, name: str) -> float:
        if self.metric is not None:
            return _number(name, self.metric.compute())
        return self.value / self.weight if self.weight and self.reduction == "mean" else self.value


class Logged:
    """Totals are kept by stage, "train" or "evaluation", and in each by the hook and the name."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.batch_size: float = 1  # The weight of a value that is logged without one.
        self._totals: dict[str, dict[tuple[str, str], _Total]] = {"train": {}, "evaluation": {}}
        self._of_step: dict[tuple[str, str], _Total] = {}
        self._ended: set[str] = set()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Lightning's signature. All values are shown and recorded, and every process sees every batch."""
        hook = self._module._current_fx_name
        on_step = hook in _BY_STEP if on_step is None else on_step
        on_epoch = hook not in _BY_STEP if on_epoch is None else on_epoch
        self._add((hook, name), value, _Total(reduction(name, reduce_fx), on_step, on_epoch), batch_size)

    def add_returned(self, name: str, value: Any) -> None:
        self._add((RETURNED, name), value, _Total("mean"), None)

    def take_step(self) -> dict[str, float]:
        """What training has logged since the last call, by the names of metrics.jsonl."""
        totals, self._of_step = self._of_step, {}
        values = {key: total.result(key[1]) if total.weight else 0.0 for key, total in totals.items()}
        return _named(values, "train", "")

    def end(self, stage: str) -> None:
        """Before the hooks of an epoch's end, which look in `trainer.callback_metrics`."""
        self._ended.add(stage)
        for (_, name), total in self._totals[stage].items():
            self._publish_total(name, total)

    def scores(self, split: str) -> dict[str, float]:
        """Of the epoch so far, or of the evaluation, by the names of the summary."""
        if split == "train":
            totals = {key: total for key, total in self._totals["train"].items() if total.on_epoch}
        else:
            totals = self._totals["evaluation"]
        return _named({key: total.result(key[1]) for key, total in totals.items()}, split, "_epoch")

    def reset(self, stage: str) -> None:
        for total in self._totals[stage].values():
            if total.metric is not None:
                total.metric.reset()
        self._totals[stage] = {}
        self._ended.discard(stage)

    def state_dict(self) -> dict[Any, Any]:
        names = {id(metric): name for name, metric in metrics_in(self._module).items()}
        return {key: {**vars(x), "metric": names.get(id(x.metric))} for key, x in self._totals["train"].items()}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        metrics = metrics_in(self._module)
        self._totals["train"] = {key: _Total(**{**x, "metric": metrics.get(x["metric"])}) for key, x in state.items()}

    def _add(self, key: tuple[str, str], value: Any, new: _Total, batch_size: float | None) -> None:
        stage, name = "train" if self._module.trainer.training else "evaluation", key[1]
        total, weight = self._totals[stage].setdefault(key, new), float(batch_size or self.batch_size)
        if isinstance(value, Metric):
            total.metric, value = value, value._forward_cache if total.on_step else None
        else:
            total.add(_number(name, value), weight)
        if stage in self._ended:
            self._publish_total(name, total)
        elif stage == "train" and value is not None and (total.on_step or key[0] in _STEPS):
            self._of_step.setdefault(key, _Total(total.reduction)).add(_number(name, value), weight)
            if total.on_step:
                publish(
                    self._module.trainer,
                    dict.fromkeys([name, *[f"{name}_step"] * total.on_epoch], _number(name, value)),
                )

    def _publish_total(self, name: str, total: _Total) -> None:
        if total.on_epoch:
            publish(self._module.trainer, dict.fromkeys([name, *[f"{name}_epoch"] * total.on_step], total.result(name)))


def publish(trainer: Any, values: Mapping[str, Any]) -> None:
    """For Lightning's callbacks and schedulers to monitor."""
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in values.items()})


def reduction(name: str, reduce_fx: Any) -> str:
    given = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if given not in _REDUCTIONS:
        raise InputError(f"self.log({name!r}) takes reduce_fx mean, sum, max or min, not {reduce_fx!r}.")
    return _REDUCTIONS[given]


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        given = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise InputError(f"self.log({name!r}) takes one number, but was given {given}.") from error


def _named(values: Mapping[tuple[str, str], float], split: str, after_train: str) -> dict[str, float]:
    """`val/acc`, `acc_val` and `acc` are all `val_acc`. Of two with one name, that which names the split wins."""
    ranked = []
    for (hook, name), value in values.items():
        found = _SPLIT_IN_NAME.search(name)
        stated = found and _SPLITS[found[1] or found[2]]
        if stated == "test" and split != "test":
            found = stated = None
        bare = _SPLIT_IN_NAME.sub("", name, count=1) if found else name
        if bare in ("samples", "seconds"):
            raise InputError(f"A module cannot name a metric {name!r}: the run's summary uses it. Rename it.")
        # One step may call another, but a hook means the split that it names.
        own = stated if stated and hook not in _STEPS and split != "test" else split
        suffix = after_train if own == "train" and not bare.endswith(after_train) else ""
        ranked.append(((hook != RETURNED, stated == own), f"{own}_{bare}{suffix}", value))
    best = {name: value for _, name, value in sorted(ranked, key=lambda each: each[0])}
    return {name: best[name] for _, name, _ in ranked}
