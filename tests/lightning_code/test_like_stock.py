"""Ordinary modules give stock Lightning's weights and logged values."""

import collections
import copy
import os
import subprocess
import sys

import numpy as np
import ordinary
import pytest
import torch
import torchmetrics
from helpers import TINY_DATA, Run, assert_close
from ordinary import L
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from stock import ours, pair, stock
from torch.optim import lr_scheduler as lr

LAYOUTS = {
    "one stage": ([], 1),
    "two stages": (["ipu.stages=2", "ipu.gradient_accumulation=3"], 3),
    "replicas": (["ipu.replicas=2", "ipu.gradient_accumulation=2"], 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["Classifier", "Autoencoder", "Regressor"])
def test_weights_and_logged_values(name, layout, tmp_path):
    settings, accumulation = LAYOUTS[layout]
    module, expected, _ = stock(*pair(name), accumulate_grad_batches=accumulation)
    run, logged = ours(tmp_path, *pair(name), *settings)
    assert run.code == 0
    assert_close(run.weights, dict(module.state_dict()))
    assert logged == [pytest.approx(each, abs=1e-5) for each in expected]
    scored = [line for line in run.metrics if any(key.startswith("val_") for key in line)]
    for line, values in zip(scored, expected):
        wanted = {key.replace("/", "_"): value for key, value in values.items() if key.startswith("val")}
        assert {key: line[key] for key in line if key.startswith("val_")} == pytest.approx(wanted, abs=1e-5)
    assert len(scored) == 4


def test_the_test_step_scores_the_best_checkpoint(tmp_path):
    run, _ = ours(tmp_path, *pair("Classifier"), "monitor=val/f1")
    module, _, trainer = stock(*pair("Classifier"), max_epochs=1)
    best = max((line for line in run.metrics if "val_f1" in line), key=lambda line: line["val_f1"])
    assert run.summary["best_checkpoint"].endswith(f"0{best['step']}")
    module.load_state_dict(load_file(tmp_path / "checkpoints" / run.summary["best_checkpoint"] / "model.safetensors"))
    (expected,) = trainer.test(module, trainer.datamodule, verbose=False)
    assert [run.summary["test_loss"], run.summary["test_acc"]] == pytest.approx(list(expected.values()), abs=1e-5)


class Steps(L.Callback):
    def __init__(self):
        self.lines = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.lines.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def test_each_steps_line_and_each_epochs_values(tmp_path):
    steps = Steps()
    _, epochs, _ = stock(*pair("Classifier"), [steps])
    run, _ = ours(tmp_path, *pair("Classifier"))
    for name in ("acc", "f1"):
        assert run.column(f"train_{name}") == pytest.approx([line[f"train/{name}_step"] for line in steps.lines])
        assert run.column(f"train_{name}_epoch") == pytest.approx([each[f"train/{name}_epoch"] for each in epochs])


def scheduled(make):
    def configure_optimizers(self):
        return make(torch.optim.Adam(self.parameters(), 0.05))

    return configure_optimizers


def warm_up(optimizer):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=5), lr.CosineAnnealingLR(optimizer, 30)]
    scheduler = lr.SequentialLR(optimizer, parts, [5])
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def every_other(optimizer):
    settings = {"scheduler": lr.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 2)), "frequency": 2}
    return ({"optimizer": optimizer, "lr_scheduler": settings},)


def plateau_by_step(optimizer):
    scheduler = lr.ReduceLROnPlateau(optimizer, patience=1, factor=0.8)
    return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "train_loss_step", "frequency": 2}]


FORMS = {
    "Alone": lambda optimizer: [optimizer],
    "Two": lambda each: (
        [each],
        [lr.StepLR(each, 1, 0.5), {"scheduler": lr.ExponentialLR(each, 0.9), "interval": "step"}],
    ),
    "Monitored": lambda each: {
        "optimizer": each,
        "lr_scheduler": lr.ReduceLROnPlateau(each, "max", patience=0),
        "monitor": "worst",
    },
    "WarmUp": warm_up,
    "EveryOther": every_other,
    "PlateauByStep": plateau_by_step,
}
for _name, _form in FORMS.items():
    globals()[_name] = type(_name, (ordinary.Autoencoder,), {"configure_optimizers": scheduled(_form)})


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_configure_optimizers(form, tmp_path):
    kind = globals()[form]
    kind.__module__ = __name__
    assert_close(ours(tmp_path, kind)[0].weights, dict(stock(kind)[0].state_dict()))


class Unvalidated(L.LightningModule):
    """As the first of Lightning's tutorials, with one of torchmetrics' functions as its loss."""

    setup, train_dataloader = ordinary.Autoencoder.setup, ordinary.Autoencoder.train_dataloader

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(36, 1)

    def training_step(self, batch, batch_idx):
        return torchmetrics.functional.mean_squared_error(self.linear(batch[0].flatten(1))[:, 0], batch[1].float())

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), 0.01)


def test_no_validation_at_all(tmp_path):
    run, _ = ours(tmp_path, Unvalidated)
    assert (run.code, run.summary["val_samples"], run.summary["val_loss"]) == (0, 0, None)
    assert_close(run.weights, dict(stock(Unvalidated)[0].state_dict()))


class Beginner(ordinary.Autoencoder):
    """The ways in which steps hand values to the host."""

    def __init__(self):
        super().__init__()
        self.kept, self.right, self.returned = collections.defaultdict(list), 0, []

    def on_validation_epoch_start(self):
        self.guesses, self.right, self.total = [], 0, torch.tensor(0.0)

    def validation_step(self, batch, batch_idx):
        guess = self.layers(batch[0].flatten(1))[:, :4].argmax(1)
        self.guesses.extend(guess.cpu().numpy().tolist())
        self.kept["labels"].append(batch[1])
        self.right += (guess == batch[1]).sum().item()
        self.total += self._error(batch)
        self.log("val_sklearn", f1_score(batch[1].cpu(), guess.cpu(), average="macro"))
        self.log("val_share", (guess == batch[1]).sum().item() / len(guess))
        self.log("val_epoch", self.current_epoch * 1.0)
        return {"guess": guess}

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(len(outputs["guess"]) * 100 + len(batch[0]) * 10 + batch_idx)

    def on_validation_epoch_end(self):
        labels = torch.cat(self.kept.pop("labels"))
        self.log("val_whole", f1_score(labels, self.guesses, average="macro"))
        self.log_dict({"val_right": float(self.right), "val_total": self.total, "val_sum": float(sum(self.returned))})


def test_lists_totals_items_and_scikit_learn(tmp_path):
    run, logged = ours(tmp_path, Beginner, None, "ipu.stages=2", "ipu.gradient_accumulation=3")
    expected = stock(Beginner, accumulate_grad_batches=3)[1]
    assert run.code == 0
    assert logged == [pytest.approx(each, abs=1e-5) for each in expected]


class WithTarget(ordinary.Autoencoder):
    """Its hooks move a frozen copy, clamp a weight and anneal a buffer."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.layers).requires_grad_(False)
        self.register_buffer("share", torch.tensor(1.0))

    def _error(self, batch):
        x = batch[0].flatten(1)
        return super()._error(batch) + self.share * (self.layers(x) - self.target(-x)).square().mean()

    def on_train_batch_start(self, batch, batch_idx):
        self.share.mul_(0.9)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 2:
            self.head.weight.data.clamp_(-0.2, 0.2)
            for slow, fast in zip(self.target.parameters(), self.layers.parameters()):
                slow.data = 0.5 * slow.data + 0.5 * fast.data


def test_hooks_that_write_weights(tmp_path):
    assert_close(ours(tmp_path, WithTarget)[0].weights, dict(stock(WithTarget)[0].state_dict()))


def test_evaluation_within_an_epoch(tmp_path):
    run, _ = ours(tmp_path, *pair("Regressor"), "evaluation.every_steps=4", "epochs=2")
    steps = Steps()
    module, _, _ = stock(*pair("Regressor"), [steps], val_check_interval=4, max_epochs=2)
    assert_close(run.weights, dict(module.state_dict()))
    assert run.column("val_rmse")[:-1] == pytest.approx([line["val_rmse"] for line in steps.lines[4::4]], abs=1e-5)


def test_lightnings_own_callbacks(tmp_path):
    callbacks = {
        "stop": "EarlyStopping,monitor:val/loss,patience:1",
        "rate": "LearningRateMonitor,logging_interval:step",
        "save": "ModelCheckpoint,monitor:val/loss",
    }
    package = L.__name__
    named = [f"+callbacks.{key}={{_target_:{package}.callbacks.{value}}}" for key, value in callbacks.items()]
    run, _ = ours(tmp_path, *pair("Classifier"), "epochs=30", *named)
    module, _, trainer = stock(*pair("Classifier"), [L.callbacks.EarlyStopping("val/loss", patience=1)], max_epochs=30)
    assert (run.summary["steps"], run.summary["stopped_early"]) == (trainer.global_step, True)
    assert_close(run.weights, dict(module.state_dict()))
    assert run.column("lr-Adam") == run.column("lr")
    best = min((line for line in run.metrics if "val_loss" in line), key=lambda line: line["val_loss"])
    files = [each.name for each in (tmp_path / "lightning/checkpoints").iterdir()]
    assert files == [f"epoch={best['epoch']}-step={best['step']}.ckpt"]


def test_lightnings_callback_on_a_plain_model(tmp_path):
    stop = (
        "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_loss,min_delta:9,patience:1}"
    )
    run = Run(tmp_path, *TINY_DATA, "trainer=lightning", "epochs=9", stop)
    assert (len(run.column("val_loss")), run.summary["stopped_early"]) == (2, True)


@pytest.mark.network
def test_the_lightning_package(tmp_path):
    """It is installed apart, since `ipu-core run` has a stand-in for where it is absent."""
    install = ["install", "--quiet", "--no-deps", "--target", str(tmp_path), f"lightning=={L.__version__}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    chosen = [__file__, "-k", "(logged_values and two) or own_callbacks", "-p", "no:cacheprovider"]
    variables = {**os.environ, "PYTHONPATH": paths, "LIGHTNING_PACKAGE": "lightning.pytorch"}
    subprocess.run([sys.executable, "-m", "pytest", *chosen], env=variables, check=True)
