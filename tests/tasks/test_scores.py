"""Whole-set scores against scikit-learn, on random outputs cut into random batches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ipu_core.data.user_dataset import UserData
from ipu_core.formats import FLOAT32
from ipu_core.tasks import Classifier, Multilabel, Regression, scores
from ipu_core.tasks.base import TaskSettings
from ipu_core.tasks.metrics import Errors

metrics = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def scored(kind, outputs, targets, random, classes=0):
    dataset = torch.utils.data.TensorDataset(outputs, targets)
    dataset.classes = classes or None
    task = kind(nn.Identity(), UserData(dataset, dataset, "data"), TaskSettings(FLOAT32, 0.0, 0, {}, {}))
    scorer, size = scores.Scorer(task, len(targets)), random.randint(2, 40)
    for rows in (np.arange(len(targets) + -len(targets) % size) % len(targets)).reshape(-1, size):
        scorer.add(task.sample_scores(outputs[rows], (None, targets[rows])))
    return SimpleNamespace(**scorer.scores("val"))


@pytest.fixture(params=range(12))
def random(request, monkeypatch):
    monkeypatch.setattr(scores, "_MOST_HELD", 200)
    return np.random.RandomState(request.param)


def logits_with_ties(random, rows, columns):
    return torch.tensor(random.randn(rows, columns).round(random.choice([0, 6])) * random.choice([1, 8])).float()


def test_classes(random):
    classes, rows = random.choice([2, 3, 12]), random.randint(20, 150)
    present = max(2, classes - random.randint(2))
    logits, labels = logits_with_ties(random, rows, classes), torch.tensor(random.permutation(rows) % present)
    found, predicted = scored(Classifier, logits, labels, random, int(classes)), logits.argmax(1)
    probabilities = logits.double().softmax(1)
    areas = [metrics.roc_auc_score(labels == each, probabilities[:, each]) for each in range(present)]
    assert found.val_samples == rows
    assert found.val_accuracy == pytest.approx(metrics.accuracy_score(labels, predicted), abs=1e-9)
    assert found.val_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"), abs=1e-9)
    assert found.val_balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, predicted), abs=1e-9)
    assert found.val_auroc == pytest.approx(areas[1] if classes == 2 else np.mean(areas), abs=1e-6)


def test_labels(random):
    columns, rows = random.randint(2, 6), random.randint(40, 150)
    logits, truth = logits_with_ties(random, rows, columns), torch.tensor(random.rand(rows, columns) < 0.3).float()
    found, probabilities = scored(Multilabel, logits, truth, random), logits.double().sigmoid()
    assert found.val_f1 == pytest.approx(metrics.f1_score(truth, probabilities >= 0.5, average="macro"), abs=1e-9)
    assert found.val_auroc == pytest.approx(metrics.roc_auc_score(truth, probabilities), abs=1e-6)
    expected = metrics.average_precision_score(truth, probabilities)
    assert found.val_mean_average_precision == pytest.approx(expected, abs=1e-6)


def test_numbers_in_any_units(random):
    rows, scale = random.randint(5, 150), 10.0 ** random.randint(-6, 6)
    truth = (random.randn(rows, random.randint(1, 3)) + random.choice([0, 1000])) * scale
    guess, truth = (torch.tensor(each).float() for each in (truth + random.randn(*truth.shape) * scale / 2, truth))
    found, (guess, truth) = scored(Regression, guess, truth, random), (guess.double(), truth.double())
    squares = metrics.mean_squared_error(truth, guess, multioutput="raw_values")
    assert found.val_rmse == pytest.approx(np.sqrt(squares).mean(), rel=1e-9)
    assert found.val_mae == pytest.approx(metrics.mean_absolute_error(truth, guess), rel=1e-9)
    assert found.val_r2 == pytest.approx(metrics.r2_score(truth, guess), abs=1e-9)


def test_a_regressions_scores_take_no_more_memory_for_more_samples():
    errors, values = Errors(), torch.randn(10_000)
    for _ in range(50):
        errors.update(values, values + 1)
    assert 2000 <= len(errors.details()["points"]["true"]) <= 4000
    assert errors.compute()["rmse"] == pytest.approx(1)
