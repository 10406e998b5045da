"""`task=regression`: each sample has a number."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import TaskSettings
from .metrics import Errors, Metric
from .supervised import Supervised, example_target


class Regression(Supervised):
    """The model learns the standardised target, so the loss is in those units. The other scores are in the target's."""

    name, target_kind, scores = "regression", "number", ("loss", "rmse", "mae", "r2")

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, loss: str = "mse") -> None:
        target = example_target(data, "val")
        if target is None or target.dim() > 2:
            raise InputError(
                f"task=regression needs samples of (input, a number or a vector), unlike those of {data.source}."
            )
        super().__init__(model, data, settings, target[0].numel())
        self.loss_name = loss
        self.mean, self.deviation = data.target_scale()
        self.check_settings()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs - (targets.reshape(outputs.shape).to(outputs.dtype) - self.mean) / self.deviation
        if self.loss_name == "mse":
            return (errors * errors).mean(dim=1)
        if self.loss_name == "l1":
            return errors.abs().mean(dim=1)
        within = errors.clamp(-1, 1)  # PopTorch has no huber_loss.
        return (within * (errors - within / 2)).mean(dim=1)

    def activation(self, outputs: Tensor) -> Tensor:
        values = outputs * self.deviation + self.mean
        return values[:, 0] if self.columns == 1 else values

    def host_columns(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets = targets.double().reshape(-1) if self.columns == 1 else targets.double()
        return super().host_columns(outputs, targets)

    def metrics(self) -> list[Metric]:
        return [Errors(), *super().metrics()]

    def decode(self, predictions: np.ndarray) -> list[dict[str, Any]]:
        return [{"value": value} for value in predictions.tolist()]

    def example_targets(self, count: int) -> Tensor:
        values = torch.linspace(0, 1, count)[:, None].expand(count, self.columns)
        return values * self.deviation + self.mean

    def plan_note(self) -> str:
        is_scaled = (self.mean, self.deviation) != (0, 1)
        scaling = f" on (target - {self.mean:.6g}) / {self.deviation:.6g}" if is_scaled else ""
        return "; ".join(filter(None, [f"{self.loss_name} loss{scaling}", super().plan_note()]))
