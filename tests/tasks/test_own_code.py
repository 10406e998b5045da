"""A user's own conf/, model, Dataset, task and LightningModule."""

import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY_DATA, Run, assert_close, config_of
from torch import nn
from torch.nn import functional as F

from ipu_core.assembly.components import build_data, build_with_offer
from ipu_core.cli import main
from ipu_core.config.schema import Component
from ipu_core.config.steps import Steps
from ipu_core.data.order import training_rows
from ipu_core.trainers import LightningTrainer, PopTorchTrainer


class Points(torch.utils.data.Dataset):
    """A regression, whose validation set fills no batch exactly."""

    def __init__(self, split):
        self.x = np.random.RandomState(len(split)).randn(100 if split == "train" else 37, 3)
        self.y = self.x @ [1, -2, 3]
        self.model_arguments = {"features": 3, "unasked": 0}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return {"x": self.x[row], "y": self.y[row]}


class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)[:, 0]


def regression(model, batch):
    guess = model(batch["x"])
    return {
        "loss": F.mse_loss(guess, batch["y"], reduction="none"),
        "error": F.l1_loss(guess, batch["y"], reduction="none"),
    }


class Module(Net, pl.LightningModule):
    epochs_seen = 0

    def training_step(self, batch, batch_idx):
        guess = self(batch["x"])
        self.log("train/error", F.l1_loss(guess, batch["y"]))
        return F.mse_loss(guess, batch["y"])

    def validation_step(self, batch):
        guess = self(batch["x"])
        self.log_dict({"val_loss": F.mse_loss(guess, batch["y"]), "val_error": F.l1_loss(guess, batch["y"])})

    def on_train_epoch_end(self):
        Module.epochs_seen += 1


class WithOptimizer(Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "conf/data/points.yaml", f"_target_: {__name__}.Points")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def own(folder, settings):
    common = "data=points model._target_=@Net ipu=pipeline2 ipu.micro_batch=4 optimizer=sgd schedule=constant epochs=2"
    overrides = dict(each.split("=", 1) for each in f"{common} device=cpu {settings}".split())
    return Run(folder, *(f"{key}={value}".replace("@", f"{__name__}.") for key, value in overrides.items()))


@pytest.mark.parametrize(
    "settings",
    [
        "task._target_=@regression ipu.async_loading=true",
        "task._target_=@regression trainer=lightning",
        "model._target_=@WithOptimizer trainer=lightning optimizer=own precision.loss_scale=8",
    ],
)
def test_a_run_equals_a_plain_pytorch_script(settings, tmp_path):
    Module.epochs_seen = 0
    run = own(tmp_path / "run", settings)

    (x, y), (val_x, val_y) = (
        (torch.tensor(each.x).float(), torch.tensor(each.y).float()) for each in (Points("train"), Points("val"))
    )
    torch.manual_seed(0)
    model = Net(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    errors = []
    for rows in (rows for epoch in range(2) for rows in training_rows(100, 0, epoch)[:96].reshape(6, 16)):
        optimizer.zero_grad()
        errors.append(F.l1_loss(model(x[rows]), y[rows]).item())
        F.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()

    assert_close(run.weights, dict(model.state_dict()), 1e-4)
    assert run.column("train_error") == pytest.approx(errors, abs=1e-4)
    assert run.summary["val_error"] == pytest.approx(F.l1_loss(model(val_x), val_y).item(), abs=1e-4)
    assert run.column("val_error")[-1] == run.summary["val_error"]
    assert (run.summary["val_samples"], run.summary["val_accuracy"]) == (37, None)
    assert Module.epochs_seen == (0 if "task" in settings else 2)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(5, 4), nn.Linear(4, 5)

    def forward(self, words):
        embedded = self.embedding(words)
        logits = self.linear(embedded + torch.ones(4))
        Words.dtypes = embedded.dtype, logits.dtype
        return logits


def word_pairs():
    words = torch.arange(64) % 5
    return (torch.utils.data.TensorDataset(words, words),) * 2


def test_precision_reaches_a_model_whose_inputs_are_integers(tmp_path):
    run = own(tmp_path / "run", "data._target_=@word_pairs model._target_=@Words ipu=single precision=mixed")
    assert (run.code, Words.dtypes) == (0, (torch.half, torch.half))
    assert run.column("val_loss")[1] < run.column("val_loss")[0]


class Noise(Points):
    def __getitem__(self, row):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()]).float(), 0


def test_a_datasets_randomness_follows_from_seed_epoch_and_sample(tmp_path):
    def draws(epoch, first_call=0, *overrides):
        config = config_of(f"model._target_={__name__}.Net", "ipu.micro_batch=10", *overrides)
        config.data.arguments.clear()
        object.__setattr__(config.data, "target", f"{__name__}.Noise")
        trainer = PopTorchTrainer(config, build_data(config), Steps(config, 100))
        return torch.cat([x.clone() for x, _ in trainer.training_batches(epoch, first_call)])

    whole = draws(1)
    assert torch.equal(draws(1, 4, "ipu.async_loading=true"), whole[40:])
    assert len(torch.cat([whole, draws(0), draws(1, 0, "seed=1")]).unique()) == 900


def brightness(model, batch):
    images, _ = batch
    return {"loss": model(images).square().mean(dim=1), "brightness": images.mean(dim=(1, 2, 3))}


def test_a_task_sees_our_images_normalised(tmp_path):
    run = Run(tmp_path / "run", *TINY_DATA, f"task._target_={__name__}.brightness", "max_steps=1")
    pixels = build_data(config_of(*TINY_DATA)).val.images
    assert run.summary["val_brightness"] == pytest.approx((pixels.mean() / 255 - 0.5) / 0.25, abs=1e-5)


def test_the_users_folder_lies_over_ours(tmp_path, capsys):
    write(tmp_path / "conf/model/cnn.yaml", "_target_: a_users_module.net\nwidth: 3")
    source = (
        "from torch.nn import *\ndef net(classes, width): return Sequential(Flatten(), Linear(400 * width, classes))"
    )
    write(tmp_path / "a_users_module.py", source)
    path = list(sys.path)
    run = Run(tmp_path / "run", *TINY_DATA, "max_steps=1")
    assert (set(run.weights), sys.path) == ({"1.weight", "1.bias"}, path)
    assert f"Config from {tmp_path / 'conf'}" in capsys.readouterr().out

    def composed(*arguments):
        assert main(["train", *arguments, "-c", "job"]) == 0
        return capsys.readouterr().out

    write(tmp_path / "more/model/cnn.yaml", "_target_: more.net")
    assert "more.net" in composed("--config-dir", "more")
    write(tmp_path / "conf/config.yaml", "whose: mine")
    assert "whose: mine" in composed()
    assert "a_users_module" in composed(f"--config-path={run.folder}")


class Ragged(Points):
    def __getitem__(self, row):
        return {"x": self.x[row, : 2 if row == 50 else 3], "y": 0.0}


class Named(Points):
    def __getitem__(self, row):
        return self.x[row], "name"


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Annealed(Module):
    def __init__(self, features):
        super().__init__(features)
        self.share = 1.0

    def on_train_batch_end(self, *_):
        self.share /= 2

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.share


class ByEpoch(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.current_epoch


class Amsgrad(Module):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), amsgrad=True)


def counted_from_one():
    return (torch.utils.data.TensorDataset(torch.arange(64) % 5, torch.arange(64) % 5 + 1),) * 2


def lazy():
    return nn.Sequential(nn.LazyLinear(1))


class Flagged(Points):
    classes = 2

    def __init__(self, train=True):
        super().__init__("train" if train else "val")


def divided():
    return torch.utils.data.random_split(Flagged(), [80, 20])


def handing_on(**kwargs):
    return Net(**kwargs)


@pytest.mark.parametrize(("target", "sizes"), [("Flagged", (100, 37)), ("divided", (80, 20))])
def test_data_sets_as_people_write_them(target, sizes):
    component = Component("data", f"{__name__}.{target}", {})
    data = build_data(SimpleNamespace(data=component, seed=0, ipu=SimpleNamespace(micro_batch=4)))
    assert (len(data.train), len(data.val)) == sizes
    assert (data.classes, data.model_arguments(())["features"]) == (["0", "1"], 3)


def test_a_factory_need_not_take_the_offer_and_a_replaced_argument_is_named():
    component = Component("model", f"{__name__}.handing_on", {"features": 5})
    assert build_with_offer(component, {"classes": 2}).layers[0].in_features == 5
    with mock.patch("ipu_core.assembly.components._log") as log:
        assert build_with_offer(component, {"features": 2}).layers[0].in_features == 2
    assert "model.features=5 is replaced" in log.warning.call_args[0][0]


class Counting(Net):
    def __init__(self, features):
        super().__init__(features)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Bytes(Points):
    def __getitem__(self, row):
        return {"x": np.ones(3, np.uint8), "y": self.y[row]}


def one_set():
    return Points("train")


def averaged(model, batch):
    return regression(model, batch)["loss"].mean()


def lossless(model, batch):
    return {"error": model(batch["x"])}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "needs samples of (input, class number)"),
        ("data._target_=@one_set", "needs two Datasets"),
        ("data._target_=@Named", "holds more than tensors"),
        ("data._target_=@Ragged task._target_=@regression ipu.async_loading=true", "Sample 50 of the training data"),
        ("task._target_=@averaged", "a value for each sample, of shape (4,)"),
        ("task._target_=@lossless", 'a value named "loss"'),
        ("task._target_=@one_set", "cannot take its arguments"),
        ("task._target_=@regression require.min_val_accuracy=0.5", 'needs a metric "accuracy"'),
        ("task._target_=@regression ipu.layers_per_ipu=[3,0]", "the model has no `head`"),
        ("task._target_=@regression optimizer=own", "needs a LightningModule"),
        ("model._target_=@Module", "needs trainer=lightning"),
        ("model._target_=@WithOptimizer trainer=lightning", "optimizer=own"),
        ("model._target_=@Scheduled trainer=lightning optimizer=own", "Add schedule=own"),
        ("model._target_=@Annealed trainer=lightning", "changed self.share from 1.0 to 0.5"),
        ("model._target_=@ByEpoch trainer=lightning", "reads self.current_epoch"),
        ("model._target_=@Amsgrad trainer=lightning optimizer=own", "amsgrad=True"),
        ("task._target_=@regression model._target_=@Counting ipu.replicas=2", "in step. Use ipu.replicas=1"),
        ("task._target_=@regression model._target_=@Branching trainer=lightning", "test_own_code.py:"),
        ("task._target_=@regression data._target_=@Bytes", "layers.0 (Linear) takes floats, but was given torch.uint8"),
        ("model._target_=@lazy", "the lazy 0.weight"),
        ("data._target_=@counted_from_one model._target_=@Words ipu=single", "label 5, but the classes are 0 to 4"),
    ],
)
def test_refusals(settings, message, tmp_path, capsys):
    assert own(tmp_path / "run", settings).code == 2
    errors = capsys.readouterr().err
    assert message in errors
    assert "Traceback" not in errors


def test_a_missing_import_is_not_blamed_on_the_users_module(tmp_path, capsys):
    write(tmp_path / "needy.py", "import absent_library")
    assert own(tmp_path / "run", "model._target_=needy.Net").code == 2
    assert "it imports absent_library, which is not installed" in capsys.readouterr().err


class Brightness(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(3, 1, 20)

    def training_step(self, batch, batch_idx):
        return {"loss": self.net(batch[0]).float().square().mean()}

    def validation_step(self, batch, batch_idx):
        return {"loss": self.net(batch[0]).float().square().mean(), "red": batch[0][:, 0].mean()}

    def configure_optimizers(self):
        return torch.optim.Adam([self.net.weight])


def test_a_module_on_our_images_trains_what_it_chose_and_can_be_evaluated_alone(tmp_path):
    settings = f"model._target_={__name__}.Brightness trainer=lightning optimizer=own precision=mixed max_steps=2"
    overrides = [*TINY_DATA, *settings.split(), "data.mean=[0.1,0.5,0.5]"]
    run, config = Run(tmp_path / "run", *overrides), config_of(*overrides)
    data = build_data(config)
    assert run.summary["val_red"] == pytest.approx((data.val.images[:, 0].mean() / 255 - 0.1) / 0.25, abs=1e-5)
    assert run.column("loss_scale") == [256, 256]
    torch.manual_seed(0)
    start = Brightness().state_dict()
    assert [name for name in start if not torch.equal(start[name], run.weights[name])] == ["net.weight"]
    scores = LightningTrainer(config, data, Steps(config, 300), run.weights).evaluate()
    assert scores == {name: run.summary[name] for name in ("val_loss", "val_red", "val_samples")}


class ClassifierWithSteps(pl.LightningModule):
    def __init__(self, channels, image_size, classes):
        super().__init__()
        self.linear = torch.nn.Linear(channels * image_size**2, classes)

    def forward(self, images):
        return self.linear(images.flatten(1))

    def training_step(self, batch, batch_idx):
        raise AssertionError("The PopTorch trainer runs no steps.")


def test_a_lightning_module_can_still_serve_as_a_plain_model(tmp_path, capsys):
    assert Run(tmp_path, *TINY_DATA, f"model._target_={__name__}.ClassifierWithSteps", "max_steps=1").code == 0
    assert "only the `forward`" in capsys.readouterr().err
