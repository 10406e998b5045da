"""Our own tasks against plain PyTorch and scikit-learn."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Run, assert_close, resume
from safetensors.torch import load_file
from torch.nn import functional as F

pytest.importorskip("sklearn")

import weighted_reference as reference
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from weighted_reference import PLAIN, WEIGHTED, new_model, plain_training, split_of

FOUR_BY_FOUR = ["ipu.micro_batch=4", "ipu.gradient_accumulation=4", "ipu.replicas=2"]
WHOLE = ["ipu.micro_batch=32", "ipu.gradient_accumulation=1"]


@pytest.mark.parametrize(
    "layout",
    [
        WHOLE,
        ["ipu.micro_batch=1", "ipu.gradient_accumulation=32"],
        [*FOUR_BY_FOUR, "ipu.stages=2", "ipu.device_iterations=3"],
        [*FOUR_BY_FOUR, "trainer=lightning"],
    ],
)
def test_class_weights_give_plain_pytorchs_run_however_the_batch_is_cut(layout, tmp_path):
    reference.assert_is_the_plain_run(Run(tmp_path, *WEIGHTED, *layout))


def test_and_on_two_processes(tmp_path):
    sys.path.append(str(Path(__file__).parents[1] / "processes"))
    from launching import as_open_mpi_would, command, commands

    work = commands(command("train", *WEIGHTED, *FOUR_BY_FOUR, "hydra.run.dir=run"))
    with as_open_mpi_would(2, *work, cwd=tmp_path) as processes:
        processes.expect(0, 0)
    reference.assert_is_the_plain_run(Run.at(tmp_path / "run"))


def test_balanced_weights_are_scikit_learns(tmp_path):
    run, (x, y) = Run(tmp_path, *PLAIN, *FOUR_BY_FOUR, "task.class_weights=balanced"), split_of("train")
    weights, model = compute_class_weight("balanced", classes=np.arange(4), y=y.numpy()), new_model()
    plain_training(model, x, y, lambda logits, labels: F.cross_entropy(logits, labels, torch.tensor(weights).float()))
    assert_close(run.weights, dict(model.state_dict()))


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_multilabel(trainer, tmp_path):
    run = Run(tmp_path, *PLAIN, *FOUR_BY_FOUR, f"trainer={trainer}", "task=multilabel", "task.threshold=0.45")
    model = new_model()
    x, y = split_of("train", target_kind="labels")
    plain_training(model, x, y.float(), F.binary_cross_entropy_with_logits)
    assert_close(run.weights, dict(model.state_dict()))
    x, y = split_of("val", target_kind="labels")
    scores = new_model(weights=run.weights)(x).double().sigmoid().detach().numpy()
    expected = {
        "val_f1": metrics.f1_score(y, scores >= 0.45, average="macro", zero_division=0),
        "val_auroc": metrics.roc_auc_score(y, scores),
        "val_mean_average_precision": metrics.average_precision_score(y, scores),
    }
    assert {name: run.summary[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "function", "trainer"),
    [("mse", F.mse_loss, "poptorch"), ("l1", F.l1_loss, "lightning"), ("huber", F.huber_loss, "poptorch")],
)
def test_regression_is_scored_in_the_targets_units(loss, function, trainer, tmp_path):
    run = Run(tmp_path, *PLAIN, *FOUR_BY_FOUR, f"trainer={trainer}", "task=regression", f"task.loss={loss}")
    (x, y), model = split_of("train", target_kind="number"), new_model(1)
    mean, deviation = y.mean(), y.std(unbiased=False)
    plain_training(model, x, (y[:, None] - mean) / deviation, function)
    assert_close(run.weights, dict(model.state_dict()))
    x, y = split_of("val", target_kind="number")
    values = (new_model(1, run.weights)(x)[:, 0].double() * deviation + mean).detach()
    expected = {
        "val_rmse": metrics.mean_squared_error(y, values) ** 0.5,
        "val_mae": metrics.mean_absolute_error(y, values),
        "val_r2": metrics.r2_score(y, values),
    }
    assert {name: run.summary[name] for name in expected} == pytest.approx(expected, abs=1e-6, rel=1e-6)


def test_top5_and_a_metric_of_the_users(tmp_path):
    kappa = "task.metrics={kappa:{_target_:torchmetrics.classification.MulticlassCohenKappa}}"
    run = Run(tmp_path, *PLAIN, *WHOLE, "data.classes=11", kappa, "+require.min.val_kappa=-1")
    x, y = split_of("val", 11)
    logits = new_model(11, run.weights)(x).detach()
    assert run.code == 0
    assert run.summary["val_top5"] == pytest.approx(metrics.top_k_accuracy_score(y, logits, k=5, labels=range(11)))
    assert run.summary["val_kappa"] == pytest.approx(metrics.cohen_kappa_score(y, logits.argmax(1)), abs=1e-6)


def test_the_test_split_is_scored_with_the_best_checkpoint(tmp_path):
    run = Run(tmp_path, *PLAIN, *WHOLE, "epochs=4", "optimizer.lr=0.7", "+require.max.test_loss=0")
    summary, (x, y) = run.summary, split_of("test")
    assert run.code == 3 and summary["best_checkpoint"] != summary["last_checkpoint"]
    best, last = (tmp_path / "checkpoints" / summary[f"{x}_checkpoint"] / "model.safetensors" for x in ("best", "last"))
    expected = F.cross_entropy(new_model(weights=load_file(best))(x), y).item()
    assert summary["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert_close(run.weights, load_file(last), 0)
    assert not any("test_loss" in line for line in run.metrics)
    assert resume(tmp_path, "require.max.test_loss=1e9", "epochs=5").code == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.class_weights=[1,2]"], "has 2 entries"),
        (["task.class_weights=[0,0,0,0]"], "all 0"),
        (["task.class_weights={cat:2}"], "cat, which is not a class"),
        (["task.label_smoothing=1"], "task.label_smoothing"),
        (["+require.min.val_rmse=1"], 'needs a metric "rmse"'),
        (["data.test_samples=null", "+require.min.test_f1=0.1"], "no test split"),
        (["task.metrics={f1:{_target_:torchmetrics.classification.MulticlassF1Score}}"], "name that is taken"),
        (["task.metrics={x:{_target_:torchmetrics.MeanSquaredError}}"], "task.metrics.x does not suit"),
        (["task.metrics={x:{_target_:torchmetrics.Nothing}}"], "Cannot load"),
        (["task=regression", "mixup_alpha=0.2"], "mixup"),
    ],
)
def test_what_is_refused_before_training(overrides, message, tmp_path, capsys):
    assert Run(tmp_path / "run", *PLAIN, *WHOLE, *overrides).code == 2
    assert message in capsys.readouterr().err
