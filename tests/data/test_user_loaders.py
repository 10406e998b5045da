"""DataLoaders and Lightning's data hooks, against real DataLoaders and plain PyTorch."""

import pickle
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import Run, assert_close, config_of
from torch import nn
from torch.nn import functional as F
from torch.utils import data as tud
from torch.utils.data import DataLoader, TensorDataset

import ipu_core
from ipu_core import InputError, objects
from ipu_core.assembly.components import build_data
from ipu_core.data.order import training_rows
from ipu_core.data.user_dataset import UserData

X = torch.linspace(-3, 3, 120).reshape(40, 3).sin()
Y = torch.arange(40) % 3
POINTS, NUMBERS = TensorDataset(X, Y), list(range(40))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_of(train, val=None, seed=0):
    return UserData(train, val, "loaders", micro_batch=4, seed=seed)


def epoch_of(data, epoch, seed=0):
    rows = data.training_rows(seed, epoch)
    return next(data.batches("train", rows, len(rows), (seed, epoch))).tolist()


def centred(samples):
    """Each row depends on the others of its batch."""
    x, y = tud.default_collate(samples)
    return [x - x.mean(dim=0), y]


class Hooks:
    num_classes = 3

    def prepare_data(self):
        self.calls = ["prepare_data"]

    def setup(self, stage):
        self.calls.append((stage, self.trainer.world_size, self.trainer.max_epochs))

    def train_dataloader(self):
        return DataLoader(POINTS, 32, collate_fn=centred, num_workers=1)

    def val_dataloader(self):
        return [DataLoader(POINTS, 16, sampler=range(5, 17), collate_fn=centred, drop_last=True)]

    def test_dataloader(self):
        return DataLoader(tud.Subset(POINTS, range(7)), 16)


class Points(Hooks, pl.LightningDataModule):
    def __init__(self, train=True):
        super().__init__()
        self.unpicklable = lambda: None


class Module(Hooks, pl.LightningModule):
    def __init__(self, classes=5):
        super().__init__()
        self.width = classes


def linear(classes):
    return nn.Linear(3, classes)


@pytest.mark.parametrize("setting", ["ipu.async_loading=true", "trainer=lightning"])
def test_a_datamodule_trains_as_a_plain_loop_over_its_loader(setting, tmp_path):
    (tmp_path / "conf/data").mkdir(parents=True)
    (tmp_path / "conf/data/points.yaml").write_text(f"_target_: {__name__}.Points")
    settings = "ipu.micro_batch=4 ipu.gradient_accumulation=2 ipu.device_iterations=1 epochs=2 schedule=constant"
    settings += f" data=points model._target_={__name__}.linear optimizer=plain_sgd optimizer.lr=0.1 device=cpu"
    run = Run(tmp_path / "run", *settings.split(), setting)
    assert run.code == 0
    torch.manual_seed(0)
    model = linear(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, (x, y) in enumerate(2 * list(DataLoader(POINTS, 4, collate_fn=centred))):
        (F.cross_entropy(model(x), y) / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(run.weights, dict(model.state_dict()))
    losses = [F.cross_entropy(model(x), y) for x, y in DataLoader(POINTS, 4, sampler=range(5, 17), collate_fn=centred)]
    assert run.summary["val_loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)
    assert run.summary["samples"] == {"train": 40, "val": 12, "test": 7}
    plan = (run.folder / "train.log").read_text()
    for note in ("loaders' batch_size=32 and 16", "num_workers=1 is replaced", "all validation samples are scored"):
        assert note in plan


def test_the_hooks_run_in_lightnings_order_with_a_trainer():
    given = Points()
    with objects.given({"data": given}):
        data = build_data(config_of("data=own", "data._target_=ipu_core.objects.data", "epochs=3"))
    assert data.datamodule is given
    assert given.calls == ["prepare_data", ("fit", 1, 3), ("test", 1, 3)]
    assert data.targets("val").tolist() == Y[5:17].tolist()
    assert pickle.loads(pickle.dumps(data)).datamodule is None


def test_own_data_is_that_of_the_model():
    data = build_data(config_of("data=own", f"model._target_={__name__}.Module"))
    assert (len(data.train), len(data.val), len(data.test)) == (40, 12, 7)
    assert data.datamodule is None
    assert data.model_arguments(()) == {}
    with pytest.raises(InputError, match="data=own needs a LightningModule"):
        build_data(config_of("data=own", "model._target_=torch.nn.Identity"))
    with pytest.raises(InputError, match="has no train_dataloader"):
        build_data(config_of("data=own", "model._target_=pytorch_lightning.LightningModule"))


def test_a_module_given_as_data_is_left_as_it_was():
    given = Module()
    with objects.given({"data": given}):
        assert len(build_data(config_of("data=own", "data._target_=ipu_core.objects.data")).val) == 12
    assert not hasattr(given, "calls")


def test_without_a_validation_loader_the_split_is_empty():
    with objects.given({"data": pl.LightningDataModule.from_datasets(POINTS)}):
        data = build_data(config_of("data=own", "data._target_=ipu_core.objects.data"))
    data.check()
    assert (len(data.train), len(data.val), data.test) == (40, 0, None)


def test_shuffling_loaders_train_as_their_datasets_do():
    settings, model = ["device=cpu", "epochs=2", "ipu.micro_batch=4"], linear(3)
    pairs = [(POINTS, POINTS), (DataLoader(POINTS, 7, shuffle=True), DataLoader(POINTS))]
    first, second = (ipu_core.train(*settings, model=model, data=pair).folder / "model.safetensors" for pair in pairs)
    assert first.read_bytes() == second.read_bytes()
    assert epoch_of(data_of(DataLoader(NUMBERS, shuffle=True)), 2, seed=5) == training_rows(40, 5, 2).tolist()


@pytest.mark.parametrize("size", [3, 4, 8])
def test_each_micro_batch_is_collated_by_itself(size):
    data = data_of(POINTS, DataLoader(POINTS, collate_fn=centred))
    made = list(data.batches("val", np.arange(22), size, None))
    expected = list(DataLoader(POINTS, min(size, 4), sampler=range(22), collate_fn=centred))
    assert all(type(batch) is tuple for batch in made)
    assert [len(x) for x, _ in made] == [len(rows) for rows in torch.arange(22).split(size)]
    assert torch.equal(torch.cat([x for x, _ in made]), torch.cat([x for x, _ in expected]))


def test_a_batch_encoding_becomes_a_dict():
    encoding = pytest.importorskip("transformers").BatchEncoding
    data = data_of(DataLoader(NUMBERS, collate_fn=lambda rows: encoding({"input_ids": torch.tensor(rows)[:, None]})))
    assert_close(next(data.batches("train", np.arange(8), 8, None)), {"input_ids": torch.arange(8)[:, None]})


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (lambda rows: torch.zeros(len(rows), max(rows)), "pad to a fixed length"),
        (lambda rows: torch.zeros(9, len(rows)), "batch_first=True"),
        (lambda rows: (torch.tensor(rows), list(map(str, rows))), "found str"),
    ],
)
def test_batches_that_an_ipu_cannot_take_are_refused_before_training(collate, message):
    with pytest.raises(InputError, match=message):
        data_of(DataLoader(NUMBERS, collate_fn=collate)).check()


class InPlace:
    def __init__(self):
        self.rows = list(range(10, 30))

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


@pytest.mark.parametrize(
    "sampler",
    [
        InPlace,
        lambda: tud.SubsetRandomSampler(range(10, 30)),
        lambda: tud.SubsetRandomSampler(range(10, 30), torch.Generator().manual_seed(random.getrandbits(30))),
        lambda: tud.WeightedRandomSampler([0] * 10 + [1] * 20, 20, replacement=False),
    ],
)
def test_a_samplers_order_follows_from_the_seed_and_the_epoch(sampler):
    unbroken, resumed, other = (data_of(DataLoader(NUMBERS, sampler=sampler()), seed=seed) for seed in (0, 0, 1))
    orders = [epoch_of(unbroken, epoch) for epoch in range(3)]
    assert len(unbroken.train) == 20
    assert all(sorted(order) == NUMBERS[10:30] for order in orders)
    assert len({tuple(order) for order in [*orders, epoch_of(other, 0, seed=1)]}) == 4
    assert epoch_of(resumed, 2) == orders[2]


def test_a_sampler_is_told_the_epoch():
    ours, theirs = (tud.DistributedSampler(NUMBERS, num_replicas=1, rank=0) for _ in range(2))
    theirs.set_epoch(3)
    assert epoch_of(data_of(DataLoader(NUMBERS, batch_sampler=tud.BatchSampler(ours, 5, False))), 3) == list(theirs)


def test_all_that_cannot_be_honoured_is_refused_at_once():
    loaders = DataLoader(POINTS, batch_sampler=[[0, 1]]), [DataLoader(POINTS)] * 2, DataLoader(POINTS, batch_size=None)
    with pytest.raises(InputError) as refusal:
        ipu_core.train("device=cpu", model=linear(3), data=loaders)
    for problem, name in zip(refusal.value.problems, ["batch_sampler", "list of loaders", "batch_size=None"]):
        assert name in problem
    assert len(refusal.value.problems) == 3
    with pytest.raises(InputError, match="DistributedSampler"):
        data_of(DataLoader(POINTS, sampler=tud.DistributedSampler(POINTS, num_replicas=2, rank=0)))
