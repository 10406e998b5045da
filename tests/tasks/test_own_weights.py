"""A user's task or LightningModule that weighs its samples, or asks for the step number."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import Run, assert_close
from torch import nn
from torch.nn import functional as F

WARNING = "divides by a count that depends on the data"


class Tokens(torch.utils.data.Dataset):
    """Most targets are ignored, and some samples have no others."""

    has_test_split = True

    def __init__(self, split):
        random = np.random.RandomState(len(split))
        self.x = torch.tensor(random.randn({"train": 32, "val": 13, "test": 11}[split], 5, 3)).float()
        counted = random.rand(len(self.x), 5) < random.choice([0, 0.3, 1], (len(self.x), 1))
        self.y = torch.tensor(np.where(counted, random.randint(4, size=counted.shape), -100))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Unweighted:
    def __call__(self, model, batch):
        logits, targets = model(batch[0]), batch[1]
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").reshape(targets.shape)
        return {"loss": losses.sum(1) / (targets >= 0).float().sum(1)}


class Weighted(Unweighted):
    def sample_weights(self, batch):
        return (batch[1] >= 0).sum(1)


class UnweightedModule(Net, pl.LightningModule):
    def training_step(self, batch, batch_idx):
        return mean_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


class WeightedModule(UnweightedModule):
    sample_weights = Weighted.sample_weights


def annealed(model, batch, step_number):
    squares = model(batch[0]).pow(2).mean((1, 2))
    return {"loss": squares, "step": squares * 0 + (-1 if step_number is None else step_number)}


def with_predictions(model, batch):
    guess, truth = model(batch[0])[:, 0, 0], batch[0][:, 0, 1]
    return {"loss": (guess - truth).pow(2), "predictions": guess, "targets": truth}


def run(folder, name, micro_batch=2, *overrides):
    is_module = name.endswith("Module")
    model, task = (name, []) if is_module else ("Net", [f"task._target_={__name__}.{name}"])
    targets = ["~model", f"+model._target_={__name__}.{model}", "~data", f"+data._target_={__name__}.Tokens", *task]
    layout = [f"ipu.micro_batch={micro_batch}", f"ipu.gradient_accumulation={8 // micro_batch}", "device=cpu"]
    recipe = ["epochs=1", "optimizer=sgd", "schedule=constant", *["trainer=lightning"] * is_module]
    return Run(folder, *targets, *layout, *recipe, *overrides)


@pytest.mark.parametrize("name", ["Weighted", "WeightedModule"])
@pytest.mark.parametrize("micro_batch", [1, 2, 8])
def test_the_loss_is_the_mean_over_all_counted_targets(name, micro_batch, tmp_path, capsys):
    trained, data = run(tmp_path, name, micro_batch), Tokens("train")
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for rows in np.random.RandomState([0, 0]).permutation(32).reshape(4, 8):
        optimizer.zero_grad()
        mean_loss(model(data.x[rows]), data.y[rows]).backward()
        optimizer.step()
    assert_close(trained.weights, dict(model.state_dict()))
    for split in ("val", "test"):
        expected = mean_loss(model(Tokens(split).x), Tokens(split).y).item()
        assert trained.summary[f"{split}_loss"] == pytest.approx(expected, abs=1e-6)
    assert WARNING not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["Unweighted", "UnweightedModule"])
def test_a_count_without_weights_draws_a_warning(name, tmp_path, capsys):
    run(tmp_path, name)
    assert "".join(capsys.readouterr()).count(WARNING) == 1


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_the_step_number(trainer, tmp_path):
    trained = run(tmp_path, "annealed", 2, "epochs=2", "ipu.device_iterations=2", f"trainer={trainer}")
    assert trained.column("train_step") == list(range(1, 9))
    assert trained.summary["val_step"] == -1


def test_a_whole_set_metric_for_a_users_task(tmp_path):
    trained = run(tmp_path, "with_predictions", 2, "task.metrics={r:{_target_:torchmetrics.PearsonCorrCoef}}")
    model, x = Net(), Tokens("val").x
    model.load_state_dict(trained.weights)
    assert trained.summary["val_r"] == pytest.approx(
        np.corrcoef(model(x)[:, 0, 0].detach(), x[:, 0, 1])[0, 1], abs=1e-6
    )
