"""The scores that are no mean over samples, from torchmetrics.

Those of our own tasks average over classes as scikit-learn does. torchmetrics takes seconds to import, so that waits
for the first evaluation.
"""

from __future__ import annotations

import abc
import importlib
import inspect
import math
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.imports import import_for_good

MOST_RANKED = 2**26  # Samples times classes. Ranking needs every probability at once, at 8 bytes each.
_CURVE_POINTS = 100
_MOST_POINTS = 4000


class Metric(abc.ABC):
    """Sees the whole split, piece by piece, without its padding."""

    @abc.abstractmethod
    def update(self, predictions: Tensor, targets: Tensor) -> None: ...

    @abc.abstractmethod
    def compute(self) -> dict[str, float]:
        """Scores by name. One that the split does not define is NaN."""

    def details(self) -> dict[str, Any]:
        """What `evaluate` needs for its table and its picture."""
        return {}


class ClassCounts(Metric):
    """Macro F1 over the classes that are true or predicted, and the mean recall of those that are true."""

    def __init__(self) -> None:
        self._counts: Any = None
        self._pairs: list[Tensor] = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        pairs, classes = torch.stack([predictions.argmax(dim=1), targets]), predictions.shape[1]
        self._counts = _label_counts(classes) if self._counts is None else self._counts
        self._pairs.append(pairs.int())
        # As labels, since the multiclass metric builds a square matrix, which many classes would not fit.
        self._counts.update(*(each[:, None] == torch.arange(classes) for each in pairs))

    def compute(self) -> dict[str, float]:
        hits, false, _, missed, support = self._counts.compute().reshape(-1, 5).double().T
        f1, recall = 2 * hits / (2 * hits + false + missed), hits / support
        return {"f1": f1.nanmean().item(), "balanced_accuracy": recall.nanmean().item()}

    def details(self) -> dict[str, Any]:
        predictions, labels = torch.cat(self._pairs, dim=1).numpy()
        return {"predictions": predictions, "labels": labels}


class LabelCounts(Metric):
    """Macro F1 over all labels. One that is never true and never predicted counts as 0."""

    def __init__(self, labels: int, threshold: float) -> None:
        self._counts, self._threshold = _label_counts(labels), threshold

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        self._counts.update(predictions >= self._threshold, targets.bool())

    def compute(self) -> dict[str, float]:
        hits, false, _, missed, _ = self._counts.compute().reshape(-1, 5).double().T
        return {"f1": (2 * hits / (2 * hits + false + missed)).nan_to_num().mean().item()}


class Ranks(Metric):
    """AUROC of each class against the rest, averaged over those that have samples on both sides.

    For labels, also the mean average precision, and each label's curve.
    """

    def __init__(self, names: Sequence[str], of_labels: bool) -> None:
        self._names, self._of_labels = names, of_labels
        self._pieces: list[tuple[Tensor, Tensor]] = []
        self._curves: list[dict[str, Any]] = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        self._pieces.append((predictions, targets.bool() if self._of_labels else targets))

    def compute(self) -> dict[str, float]:
        functional, columns = _torchmetrics("functional.classification"), self._pieces[0][0].shape[1]
        areas: list[float] = []
        precisions: list[float] = []
        self._curves = []
        labels = None if self._of_labels else torch.cat([targets for _, targets in self._pieces])
        present = range(columns) if labels is None else [1] if columns == 2 else labels.unique().tolist()
        for column in present:
            scores = torch.cat([predictions[:, column] for predictions, _ in self._pieces])
            truth = torch.cat([each[:, column] for _, each in self._pieces]) if labels is None else labels == column
            if scores.isnan().any():
                areas, precisions = [], []
                break
            if truth.any() and not truth.all():
                areas.append(functional.binary_auroc(scores, truth.long(), validate_args=False).item())
            if self._of_labels:
                precisions.append(self._average_precision(column, scores, truth) if truth.any() else 0.0)
        return {"auroc": _mean(areas), **({"mean_average_precision": _mean(precisions)} if self._of_labels else {})}

    def details(self) -> dict[str, Any]:
        return {"precision_recall": self._curves} if self._of_labels else {}

    def _average_precision(self, column: int, scores: Tensor, truth: Tensor) -> float:
        functional, arguments = _torchmetrics("functional.classification"), (scores, truth.long())
        area = functional.binary_average_precision(*arguments, validate_args=False).item()
        precision, recall, _ = functional.binary_precision_recall_curve(*arguments, validate_args=False)
        # Evenly in recall, which falls along the curve, since most of its points may lie at a recall of 1.
        levels = torch.linspace(-1, 0, _CURVE_POINTS + 1, dtype=recall.dtype)
        kept = (torch.searchsorted(-recall, levels, right=True) - 1).unique()
        name = self._names[column] if self._names else str(column)
        curve = {"precision": precision[kept].tolist(), "recall": recall[kept].tolist()}
        self._curves.append({"class": name, "samples": int(truth.sum()), "average_precision": area, **curve})
        return area


class Errors(Metric):
    """RMSE, MAE and R2. With several outputs, each is the mean of theirs."""

    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}
        self._centre = self._spread = torch.empty(0)
        self._points, self._stride, self._seen = torch.empty(0, 2, dtype=torch.float64), 1, 0

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        predictions, targets = (each.reshape(len(each), -1).double() for each in (predictions, targets))
        if not self._metrics:
            self._begin(targets)
        self._metrics["rmse"].update(predictions, targets)
        self._metrics["mae"].update(predictions, targets)
        self._metrics["r2"].update(*((each - self._centre) / self._spread for each in (predictions, targets)))
        self._keep_points(torch.stack([targets[:, 0], predictions[:, 0]], dim=1))

    def compute(self) -> dict[str, float]:
        defined = {name: metric for name, metric in self._metrics.items() if name != "r2" or self._seen > 1}
        return {name: defined[name].compute().mean().item() if name in defined else math.nan for name in self._metrics}

    def details(self) -> dict[str, Any]:
        return {"points": dict(zip(("true", "predicted"), self._points.T.tolist()))}

    def _begin(self, targets: Tensor) -> None:
        module = _torchmetrics("regression")
        rmse = module.MeanSquaredError(squared=False, num_outputs=targets.shape[1])
        self._metrics = {"rmse": rmse, "mae": module.MeanAbsoluteError(), "r2": module.R2Score()}
        for metric in self._metrics.values():
            _alone(metric).set_dtype(torch.float64)
        # R2 is the same in any units, but torchmetrics takes sums under 1e-4 for 0, and loses digits to an offset.
        spread = targets.std(dim=0, unbiased=False)
        self._centre, self._spread = targets.mean(dim=0), torch.where(spread > 0, spread, 1.0) / 1000

    def _keep_points(self, points: Tensor) -> None:
        """Every so many samples, and fewer as the split goes on."""
        self._points = torch.cat([self._points, points[-self._seen % self._stride :: self._stride]])
        self._seen += len(points)
        while len(self._points) > _MOST_POINTS:
            self._points, self._stride = self._points[::2], self._stride * 2


class ConfiguredMetric(Metric):
    """One of `task.metrics`."""

    def __init__(self, name: str, build: Any, classes: Sequence[str]) -> None:
        self._name, self._classes = name, classes
        taken = inspect.signature(build.func).parameters
        sizes = {size: len(classes) for size in ("num_classes", "num_labels") if size in taken and classes}
        self._metric = _alone(self._guarded(lambda: build(**{**sizes, **build.keywords})))

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        is_binary = any(each.__name__.startswith("Binary") for each in type(self._metric).__mro__)
        if is_binary and targets.dim() == 1 and predictions.shape[1:] == (2,):
            predictions = predictions[:, 1]
        self._guarded(lambda: self._metric.update(predictions, targets))

    def compute(self) -> dict[str, float]:
        result = self._guarded(self._metric.compute)
        if isinstance(result, Tensor) and result.dim() == 1 and len(result) > 1:
            result = dict(zip(self._classes if len(result) == len(self._classes) else range(len(result)), result))
        named = {f"{self._name}_{key}": x for key, x in result.items()} if isinstance(result, Mapping) else {}
        scores = named or {self._name: result}
        if not all(isinstance(x, (int, float)) or (isinstance(x, Tensor) and x.numel() == 1) for x in scores.values()):
            raise InputError(f"task.metrics.{self._name} must give a number, or a vector or a dict of numbers.")
        return {name: float(value) for name, value in scores.items()}

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise InputError(f"task.metrics.{self._name} does not suit this task: {error}") from error


def _torchmetrics(module: str) -> Any:
    import_for_good("torchmetrics")
    return importlib.import_module(f"torchmetrics.{module}")


def _alone(metric: Any) -> Any:
    """Every process is given all the samples already, so torchmetrics must not gather them again."""
    for each in metric.modules():
        each.distributed_available_fn = lambda: False
    return metric


def _label_counts(labels: int) -> Any:
    return _alone(_torchmetrics("classification").MultilabelStatScores(labels, average=None, validate_args=False))


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan
