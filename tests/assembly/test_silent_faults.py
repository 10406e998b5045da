"""A user's code that would give a wrong number, or fail late, is kept right, warned of, or refused at the start."""

import random
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import Forward, Run, assert_close, batch, mlp, options, resume
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from ipu_core.data.order import training_rows
from ipu_core.portable import poptorch

TRAINERS = ["trainer=poptorch", "trainer=lightning"]


class Rows(torch.utils.data.Dataset):
    def __init__(self, split, kind="floats", spoilt=None):
        self.kind, self.spoilt = kind, spoilt if split == "val" else None

    def __len__(self):
        return 32

    def __getitem__(self, row):
        x = torch.arange(4) + row % 5
        if row == 20 and self.spoilt:
            return (x[:3].float(), 0) if self.spoilt == "shape" else (x.float(), 7)
        inputs = {"floats": x.float(), "bytes": x.byte(), "ids": x, "tokens": {"input_ids": x.tolist(), "mask": x > 1}}
        return inputs[self.kind], row % 2


@pytest.fixture
def train(tmp_path, capsys):
    """Gives the run, and all that it printed."""
    (tmp_path / "conf/data").mkdir(parents=True)
    (tmp_path / "conf/data/rows.yaml").write_text(f"_target_: {__name__}.Rows")

    def training(model, *overrides):
        settings = ["data=rows", f"model._target_=@{model}", "ipu.micro_batch=2", "epochs=2", "device=cpu", *overrides]
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        run = Run(folder, f"--config-dir={tmp_path}/conf", *(each.replace("@", f"{__name__}.") for each in settings))
        return run, "".join(capsys.readouterr())

    return training


def plain():
    return nn.Linear(4, 2)


def frozen_norm():
    return nn.Sequential(nn.BatchNorm1d(4).eval().requires_grad_(False), nn.BatchNorm1d(4), plain())


class FreezingInTrain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), nn.BatchNorm1d(4), plain())

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


@pytest.mark.parametrize("model", ["frozen_norm", "FreezingInTrain"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_module_keeps_its_own_mode(trainer, model, train):
    run, output = train(model, trainer)
    assert torch.equal(run.weights["0.running_mean"], torch.zeros(4))
    assert run.weights["1.num_batches_tracked"] == 32
    assert ("Kept in evaluation mode, as the constructor left them: 0." in output) == (model == "frozen_norm")


def all_in_evaluation():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), plain()).eval()


def test_a_resume_keeps_the_modes_that_the_run_began_with(train):
    whole, begun = train("all_in_evaluation")[0], train("all_in_evaluation", "max_steps=5")[0]
    assert resume(begun.folder, "max_steps=null", "--trust-code").code == 0
    assert_close(begun.weights, whole.weights, 0)
    assert whole.weights["0.num_batches_tracked"] == 0

    with mock.patch.object(nn.Sequential, "eval", lambda self: self):  # As an earlier release trained it.
        whole, begun = train("all_in_evaluation")[0], train("all_in_evaluation", "max_steps=5")[0]
    assert resume(begun.folder, "max_steps=null", "--trust-code").code == 0
    assert_close(begun.weights, whole.weights, 0)
    assert whole.weights["0.num_batches_tracked"] == 32


class Merging(nn.Linear):
    """As LoRA layers do, it adds its adapter to its weight for evaluation."""

    def __init__(self):
        super().__init__(4, 2)
        self.adapter, self.merged = nn.Parameter(torch.randn(2, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


def test_tracing_the_evaluation_early_leaves_the_weights_alone(train):
    run, _ = train("Merging", "max_steps=1")
    torch.manual_seed(0)
    x, y = torch.utils.data.default_collate([Rows("train")[row] for row in training_rows(32, 0, 0)[:2].tolist()])
    assert run.column("train_loss") == pytest.approx([F.cross_entropy(Merging()(x), y).item()])


GENERATOR = np.random.default_rng(0)
CALLS = 0


def helper_draws():
    return GENERATOR.random()


def count_call():
    global CALLS
    CALLS += 1
    return CALLS


class Holder:
    def __init__(self):
        self.python, self.numpy, self._count, self.totals = random.Random(0), np.random.RandomState(0), 0, {"n": 0}

    def count(self):
        self._count += 1
        return self._count

    def total(self):
        self.totals["n"] += 1
        return 1


def rebinding(module, x):
    module.average = 0.9 * module.average + 0.1 * x.mean()
    return 1


def slowing(module, x):
    module.dropout.p *= 0.5
    return 1


# What forward does, and what the warning names.
FROZEN = {
    "np.random": (lambda m, x: np.random.beta(1, 1), "draws from np.random"),
    "random": (lambda m, x: random.random(), "draws from Python's random module"),
    "a held Random": (lambda m, x: m.holder.python.random(), "draws from Holder.python"),
    "a held RandomState": (lambda m, x: m.holder.numpy.randn(), "draws from Holder.numpy"),
    "a helper's global": (lambda m, x: helper_draws(), "draws from GENERATOR"),
    "a new generator": (lambda m, x: np.random.default_rng().random(), f"a new generator, at {__file__}:"),
    "an attribute": (lambda m, x: m.holder.count(), "changes Holder._count"),
    "an entry": (lambda m, x: m.holder.total(), "changes Holder.totals['n']"),
    "a global": (lambda m, x: count_call(), "changes CALLS"),
    "a layer's setting": (slowing, "changes Dropout.p"),
    "a running mean": (rebinding, "changes Forward.average"),
}


def traced_with(factor):
    held = dict(holder=Holder(), dropout=nn.Dropout(), average=0.0)
    poptorch.inferenceModel(Forward(lambda m, x: x * factor(m, x), **held))(torch.ones(2))


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_value_is_named(name, caplog):
    factor, named = FROZEN[name]
    traced_with(factor)
    (warning,) = caplog.messages
    assert named in warning and "frozen for the whole run" in warning


def test_what_is_the_same_at_each_call_is_no_cause_for_a_warning(caplog):
    def factor(module, x):
        module.first_shape, module.dropout.p = x.shape, 0.5
        return np.random.default_rng(3).random() + module.holder._count + torch.rand(2)

    traced_with(factor)
    assert caplog.messages == []


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.identity(m, "weight")])
def test_a_weight_that_torch_recomputes_is_not_frozen(wrap, caplog):
    poptorch.inferenceModel(wrap(plain()).eval())(torch.ones(1, 4))
    assert caplog.messages == []


def test_odd_attributes_do_not_stop_the_watch(caplog):
    class Slotted:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    class Local(random.Random):
        pass

    labels = Holder()
    vars(labels)[0] = "cat"
    model = Forward(lambda m, x: F.adaptive_avg_pool1d(input=x, output_size=1) * m.local.random())
    vars(model).update(labels=labels, slotted=Slotted(), local=Local())
    poptorch.inferenceModel(model)(torch.ones(1, 2, 4))
    assert ["draws from Forward.local" in each for each in caplog.messages] == [True]


class Mixing:
    def __init__(self):
        self.step = 0

    def __call__(self, model, batch):
        self.step += 1
        return F.cross_entropy(model(batch[0] * np.random.beta(1, 1)), batch[1], reduction="none")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_runs_log_has_each_such_warning_once(trainer, train):
    run, output = train("plain", "task._target_=@Mixing", trainer)
    for text in (output, (run.folder / "train.log").read_text()):
        assert (text.count("draws from np.random"), text.count("changes Mixing.step")) == (1, 1)


def test_parameters_that_the_optimiser_was_not_given_are_trained_with_a_warning(caplog):
    model = mlp()
    first = model.net[0].weight.detach().clone()
    optimizer = poptorch.optim.SGD(model.net[3].parameters(), lr=0.1)
    poptorch.trainingModel(model, options(), optimizer)(*batch(4))
    assert not torch.equal(model.net[0].weight, first)
    assert "not given net.0.weight (4 such parameters in all)" in caplog.text and "requires_grad_(False)" in caplog.text


class Reusing(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = plain()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.linear(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)


def test_a_validation_step_may_call_the_training_step(train):
    run, _ = train("Reusing", "trainer=lightning")
    x, y = torch.utils.data.default_collate([Rows("val")[row] for row in range(32)])
    expected = F.cross_entropy(F.linear(x, run.weights["linear.weight"], run.weights["linear.bias"]), y)
    assert run.summary["val_loss"] == pytest.approx(expected.item(), abs=1e-6)


class SetUpByAHook(Reusing):
    def __init__(self):
        super().__init__()
        self.scales = {}

    def on_validation_start(self):
        self.scales["val"] = 1

    def validation_step(self, batch, batch_idx):
        return self.scales["val"] * self.training_step(batch, batch_idx)


def test_a_validation_step_may_rely_on_its_hooks(train):
    assert train("SetUpByAHook", "trainer=lightning", "max_steps=1")[0].code == 0


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return super().forward(x if self.training or x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["Branching"], "reads a tensor's value"),
        (["plain", "+data.spoilt=shape"], "Sample 20 of the validation data is"),
        (["plain", "+data.spoilt=label"], "Sample 20 of the validation data has the label 7"),
    ],
)
def test_what_evaluation_would_refuse_is_refused_before_training(settings, cause, train):
    run, output = train(*settings)
    assert (run.code, cause in output) == (2, True)
    assert not (run.folder / "metrics.jsonl").exists()


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 2)

    def forward(self, input_ids, mask):
        return {"logits": (self.embedding(input_ids) * mask[..., None]).sum(1)}


class ByDict(ByKeyword):
    def forward(self, tokens):
        return super().forward(**tokens)["logits"]


@pytest.mark.parametrize("model", [ByKeyword, ByDict])
def test_a_sample_may_be_a_tokenisers_dict_and_a_label(model, train):
    run, _ = train(model.__name__, "+data.kind=tokens")
    trained, ids = ByKeyword(), torch.stack([torch.arange(4) + row % 5 for row in range(32)])
    trained.load_state_dict(run.weights)
    expected = F.cross_entropy(trained(ids, ids > 1)["logits"], torch.arange(32) % 2)
    assert_close(torch.tensor(run.summary["val_loss"]), expected.detach())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.output.weight = self.embedding.weight

    def forward(self, ids):
        return self.output(self.layers(self.embedding(ids))).mean(1)


def next_token(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


class TiedWithHead(Tied):
    head = property(lambda self: self.output)


def test_a_tied_model_is_told_to_name_its_head_and_then_trains(train):
    settings = ["+data.kind=ids", "task._target_=@next_token", "ipu=pipeline2", "ipu.gradient_accumulation=8"]
    run, output = train("Tied", *settings)
    assert (run.code, "give the model a `head` property" in output, "fewer" in output) == (2, True, False)
    assert train("TiedWithHead", *settings)[0].code == 0


class Functional(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)


class Counting(Functional):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return super().forward(x)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["plain", "+data.kind=bytes"], "takes floats, but was given torch.uint8"),
        (["Functional", "+data.kind=bytes"], "takes floats, but was given torch.uint8"),
        (["Functional", "+data.kind=bytes", "precision=fp16"], "takes floats, but was given torch.uint8"),
        (["Counting", "ipu.replicas=2"], "Use ipu.replicas=1"),
    ],
)
def test_a_models_mistake_needs_no_traceback(settings, cause, trainer, train):
    run, output = train(*settings, trainer)
    assert (run.code, cause in output, "Traceback" in output) == (2, True, False)
