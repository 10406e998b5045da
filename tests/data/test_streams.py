"""Training on an IterableDataset, and the fingerprint of a user's data."""

import itertools
import random

import numpy as np
import pytest
import torch
from helpers import Run, assert_close, config_of, resume, signal_at
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import ipu_core
from ipu_core import InputError, objects
from ipu_core.assembly.components import build_data
from ipu_core.config.steps import Steps
from ipu_core.data import stream
from ipu_core.data.order import StreamRows, rows_of_calls
from ipu_core.data.user_dataset import UserData
from ipu_core.training.loop import Loop

X, Y = torch.linspace(-3, 3, 150).reshape(50, 3).sin(), torch.arange(50) % 3
SETTINGS = ["device=cpu", "ipu.micro_batch=8", "ipu.gradient_accumulation=2", "ipu.device_iterations=1"]
PLAIN = [*SETTINGS, "schedule=constant", "optimizer=plain_sgd", "optimizer.lr=0.1"]


class Made(IterableDataset):
    def __init__(self, make, *arguments):
        self.make, self.arguments, self.opened = make, arguments, 0

    def __iter__(self):
        self.opened += 1
        return iter(self.make(*self.arguments))


def noise(count=None):
    for _ in itertools.islice(itertools.count(), count):
        yield torch.randn(3) + np.random.rand(), random.randrange(3)


def noisy():
    return Made(noise), Made(noise, 21)


def linear():
    return nn.Linear(3, 3)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(folder, *overrides):
    targets = ["data=own", f"data._target_={__name__}.noisy", f"model._target_={__name__}.linear"]
    return Run(folder, *PLAIN, *targets, *overrides)


def read(data, rows, split="train"):
    return next(data.batches(split, np.array(rows), len(rows), None)).tolist()


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_a_stream_trains_as_a_plain_loop_that_starts_it_again(trainer):
    model, given = linear(), DataLoader(Made(zip, X, Y), batch_size=5)
    run = ipu_core.train(*PLAIN, "max_steps=9", f"trainer={trainer}", model=model, data=(given, Made(zip, X[:21], Y)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (torch.arange(9 * 16) % 50).split(16):
        optimizer.zero_grad()
        F.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    assert_close(Run.at(run.folder).weights, dict(model.state_dict()))
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(model(X[:21]), Y[:21]).item(), abs=1e-5)
    assert run.summary["samples"] == {"train": None, "val": 21}
    assert "the schedule spans max_steps=9" in (run.folder / "train.log").read_text()


@pytest.mark.parametrize("setting", ["ipu.async_loading=true", "trainer=lightning"])
def test_a_random_stream_resumes_with_the_same_bits(setting, tmp_path):
    unbroken = command(tmp_path / "unbroken", "max_steps=12", setting.replace("true", "false"))
    with signal_at(Loop, "data_arrived", 6):
        stopped = command(tmp_path / "run", f"max_steps={10**9}", setting)
    assert stopped.summary["steps"] == 6
    assert resume(stopped.folder, "max_steps=9", "--trust-code").code == 0
    resumed = resume(stopped.folder, "max_steps=12", "--trust-code")
    assert resumed.column("train_loss") == unbroken.column("train_loss")
    assert_close(resumed.weights, unbroken.weights, 0)


def test_the_steps_of_a_stream():
    data = UserData(Made(itertools.count), None, "stream")
    with pytest.raises(InputError, match="max_steps"):
        Steps(config_of(), len(data.train))
    assert Steps(config_of("max_steps=10"), len(data.train)).rate_factor(5) == pytest.approx(0.5)
    steps = Steps(config_of("max_steps=10", "schedule.total_steps=20"), len(data.train))
    assert (steps.total, steps.rate_factor(10)) == (10, pytest.approx(0.5))
    rows = rows_of_calls(data, 0, Steps(config_of(*SETTINGS, f"max_steps={10**12}"), len(data.train)), 0, 3)
    assert (len(rows), rows[:2].tolist()) == ((10**12 - 3) * 16, [48, 49])
    with pytest.raises(InputError, match="no end"):
        data.targets("train")


def test_processes_take_turns_at_one_stream():
    def data():
        return UserData(Made(lambda: (x for x, _ in noise())), None, "stream")

    whole = np.reshape(read(data(), range(24, 264)), (-1, 3, 4, 3))
    for rank in range(3):
        assert read(data(), StreamRows(24, 240).share(4, rank, 3)[:]) == whole[:, rank].reshape(-1, 3).tolist()


def test_streams_are_opened_once_and_no_sample_is_lost_to_a_look():
    train, val = Made(iter, itertools.count()), Made(iter, iter(range(70)))
    data = UserData(train, val, "streams")
    data.check()
    for start in range(0, 300, 100):
        assert read(data, range(start, start + 100)) == list(range(start, start + 100))
        assert read(data, range(len(data.val)), "val") == list(range(70))
    assert (train.opened, val.opened) == (1, 1)


def test_a_validation_stream_too_large_to_keep_is_read_again(monkeypatch):
    monkeypatch.setattr(stream, "_BYTES_KEPT", 0)
    data = UserData([0], Made(range, 200), "stream")
    assert [read(data, range(len(data.val)), "val") for _ in range(2)] == [list(range(200))] * 2
    with pytest.raises(InputError, match="gives other samples"):
        UserData([0], Made(iter, iter(range(200))), "stream").check()


def test_streams_that_cannot_serve_are_refused():
    with pytest.raises(InputError, match="not ended after 100,000 samples"):
        UserData([0], Made(itertools.count), "stream")
    with pytest.raises(InputError, match="has no samples"):
        UserData(Made(list), None, "stream")
    once = UserData(Made(iter, iter(range(100))), None, "stream")
    assert read(once, range(100)) == list(range(100))
    with pytest.raises(InputError, match="ran out after 100 samples"):
        read(once, [100])


def test_hugging_faces_stream_is_shuffled_anew_for_each_pass():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset()
    rows = rows.shuffle(seed=1, buffer_size=8)
    ours = next(UserData(rows, None, "stream").batches("train", np.arange(40), 40, None))["x"].tolist()
    theirs = []
    for epoch in range(2):
        rows.set_epoch(epoch)
        theirs += [row["x"] for row in rows]
    assert ours == theirs
    assert ours[:20] != ours[20:]
    with objects.given({"data": datasets.IterableDatasetDict(train=rows, validation=rows.take(7))}):
        assert len(build_data(config_of("data=own", "data._target_=ipu_core.objects.data")).val) == 7


class Augmented(Dataset):
    def __init__(self, draw, labels=Y, seed=None):
        self.draw, self.labels, self.transforms = draw, labels, [{"rng": np.random.default_rng(seed)}]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return X[row] + self.draw(self.transforms[0]["rng"]), self.labels[row]


def fingerprint(train, val=None):
    return UserData(train, val, "data").describe()["data"]["fingerprint"]


@pytest.mark.parametrize(
    "draw", [lambda _: torch.rand(()), lambda own: own.random() < 0.02, lambda _: np.random.default_rng().random()]
)
def test_augmentation_does_not_change_a_fingerprint_but_a_label_does(draw):
    changed = Y.clone()
    changed[17] += 1
    assert len({fingerprint(Augmented(draw)) for _ in range(5)}) == 1
    assert fingerprint(Augmented(draw)) != fingerprint(Augmented(draw, changed))


def test_a_fingerprint_is_cheap_and_leaves_a_datasets_generator_alone():
    reads = []

    class Huge(Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, row):
            reads.append(row)
            return row

    fingerprint(Huge())
    assert len(reads) < 600
    assert max(reads) == 10**9 - 1
    data = UserData(Augmented(lambda own: own.random(), seed=1), None, "data")
    data.describe()
    assert data.train.dataset.transforms[0]["rng"].random() == np.random.default_rng(1).random(2)[1]
    assert fingerprint(Made(range, 5)) != fingerprint(Made(range, 1, 6))
    assert fingerprint([0], DataLoader(Y, sampler=[0, 1])) != fingerprint([0], DataLoader(Y, sampler=[0, 2]))


def test_a_resume_notices_changed_data_unless_the_run_has_no_fingerprint(tmp_path, monkeypatch):
    model, inputs = linear(), X.clone()
    data = TensorDataset(inputs, Y), TensorDataset(X, Y)
    run = ipu_core.train(*PLAIN, "epochs=1", model=model, data=data)
    with monkeypatch.context() as as_released:
        as_released.setattr(UserData, "describe", lambda self: {})
        released = ipu_core.train(*PLAIN, "epochs=1", model=model, data=data)
    assert released.resume("epochs=2").summary["steps"] == 6
    inputs[31, 2] += 0.5
    with pytest.raises(InputError, match="The data has changed"):
        run.resume("epochs=2")
