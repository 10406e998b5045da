"""What a user's task and a user's LightningModule may both ask for: a weight for each sample, and the step number."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from .counts import Counts
from .scores import weight_of
from .weights import row_count, row_weights, sample_shares, weighted_mean

_STEP_NUMBER = "step_number"


def takes_step_number(function: Callable[..., Any]) -> bool:
    return _STEP_NUMBER in inspect.signature(function).parameters


class StepExtras:
    """`owner` may have `sample_weights`. `prepared` turns a batch into what the user's code sees."""

    def __init__(self, owner: Any, step: Callable[..., Any], prepared: Callable[[Any], Any], source: str) -> None:
        weigh = getattr(owner, "sample_weights", None)
        self._weigh = weigh if callable(weigh) else None
        self._prepared, self._source = prepared, source
        self._takes_step = takes_step_number(step)
        self.counts = Counts(source, self._weigh is not None)

    def attach(self, batch: Any, steps: range, micro_batches: int) -> Any:
        """On the host. A batch that needs nothing stays as it is."""
        self.counts.check_batch(batch)
        extras = {}
        if self._weigh:
            extras["shares"] = sample_shares(self._weights(batch), len(steps))
        if self._takes_step:
            extras[_STEP_NUMBER] = torch.tensor(steps).repeat_interleave(micro_batches)
        return (batch, extras) if extras else batch

    def detach(self, batch: Any) -> tuple[Any, Mapping[str, Tensor]]:
        """The opposite of `attach`."""
        return (batch[0], batch[1]) if self._weigh or self._takes_step else (batch, {})

    def arguments(self, function: Callable[..., Any], extras: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """The keywords for the user's function. Evaluation has no extras, and no step number."""
        if not takes_step_number(function):
            return {}
        return {_STEP_NUMBER: extras[_STEP_NUMBER].reshape(()) if _STEP_NUMBER in extras else None}

    def mean(self, values: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """On the device, of a value for each sample."""
        return weighted_mean(values, extras["shares"]) if self._weigh else values.mean()

    def scaled(self, mean: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """On the device, of a value that is the micro batch's own weighted mean already."""
        return weighted_mean(mean, extras["shares"].mean()) if self._weigh else mean

    def weighted(self, columns: dict[str, np.ndarray], batch: Any) -> dict[str, np.ndarray]:
        """On the host, for a `Scorer`."""
        if not self._weigh:
            return columns
        weights = self._weights(batch).numpy()
        totals = {name: np.where(weights > 0, values, 0) * weights for name, values in columns.items()}
        return {**totals, **dict.fromkeys(map(weight_of, columns), weights)}

    def total_weight(self, batch: Any) -> float:
        """On the host."""
        return float(self._weights(batch).sum()) if self._weigh else row_count(batch)

    def _weights(self, batch: Any) -> Tensor:
        weigh: Any = self._weigh
        return row_weights(lambda each: weigh(self._prepared(each)), batch, f"{self._source}.sample_weights")
