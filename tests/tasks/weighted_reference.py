"""A run with class weights, and the same in plain PyTorch with whole batches of 32."""

import numpy as np
import torch
from helpers import TINY_VIT
from sklearn import metrics
from torch.nn import functional as F

from ipu_core.data import synthetic
from ipu_core.models import ViT

WEIGHTS = [0.2, 5.0, 0.0, 1.0]
DATA = ["data=synthetic", "data.train_samples=96", "data.val_samples=37", "data.image_size=8", "data.classes=4"]
PLAIN = [*DATA, *TINY_VIT, "device=cpu", "epochs=1", "optimizer=sgd", "schedule=constant", "data.test_samples=23"]
WEIGHTED = [*PLAIN, f"task.class_weights={WEIGHTS}", "task.label_smoothing=0.1"]


def split_of(name, classes=4, **arguments):
    split = getattr(synthetic(96, 37, 3, 8, classes, 0.5, 0.25, test_samples=23, **arguments), name)
    return (torch.tensor(split.images) / 255 - 0.5) / 0.25, torch.tensor(split.labels)


def new_model(outputs=4, weights=None):
    torch.manual_seed(0)
    model = ViT(3, 8, outputs, layers=2, width=16, mlp_width=16)
    if weights:
        model.load_state_dict(weights)
    return model


def weighted_loss(logits, labels):
    return F.cross_entropy(logits, labels, torch.tensor(WEIGHTS), label_smoothing=0.1)


def plain_training(model, x, y, loss_of):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9), []
    for rows in np.random.RandomState([0, 0]).permutation(96).reshape(3, 32):
        optimizer.zero_grad()
        loss = loss_of(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def classification_scores(logits, labels):
    probabilities = logits.double().softmax(1).detach().numpy()
    predicted = probabilities.argmax(1)
    ranked = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "f1": metrics.f1_score(labels, predicted, average="macro"),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "auroc": metrics.roc_auc_score(labels, ranked, multi_class="ovr"),
    }


def assert_is_the_plain_run(run):
    model = new_model()
    losses = plain_training(model, *split_of("train"), weighted_loss)
    torch.testing.assert_close(run.weights, dict(model.state_dict()), atol=1e-5, rtol=0)
    np.testing.assert_allclose(run.column("train_loss"), losses, atol=1e-5)
    for split in ("val", "test"):
        x, y = split_of(split)
        logits = new_model(weights=run.weights)(x)
        for name, value in {"loss": weighted_loss(logits, y).item(), **classification_scores(logits, y)}.items():
            assert abs(run.summary[f"{split}_{name}"] - value) < 1e-6, (split, name)
        assert run.summary[f"{split}_samples"] == len(y)
