"""Where PopTorch's optimisers differ from torch's, with values worked out by hand."""

import copy
import pickle

import pytest
import torch
from helpers import Forward, assert_same_weights, batch, mlp, plain_call
from torch import nn

from ipu_core.portable import poptorch
from ipu_core.portable.poptorch import optim


class Fixture:
    """A weight whose gradient is the input."""

    def __init__(self, cls, weight=(1.0,), **settings):
        self.model = Forward(
            lambda self, g: poptorch.identity_loss(self.weight * g, "sum"), weight=nn.Parameter(torch.tensor(weight))
        )
        self.optimizer = cls(self.model.parameters(), **settings)
        self.executor = poptorch.trainingModel(self.model, optimizer=self.optimizer)

    def step(self, *gradient):
        self.executor(torch.tensor(gradient))
        return self.model.weight.tolist()

    def send(self, **changes):
        self.optimizer.param_groups[0].update(changes)
        self.executor.setOptimizer(self.optimizer)


def near(*values):
    return pytest.approx(list(values), abs=1e-6)


def test_dampening_acts_on_the_first_step():
    assert Fixture(optim.SGD, lr=0.1, dampening=0.5).step(0.5) == near(0.975)


def test_lamb_trust_ratio():
    assert Fixture(optim.LAMB, (3.0, 4.0), lr=0.1, weight_decay=0).step(1.0, 1.0) == near(2.646447, 3.646447)
    assert Fixture(optim.LAMB, (3.0, 4.0), lr=0.1, weight_decay=0, max_weight_norm=0).step(1.0, 1.0) == near(2.9, 3.9)
    assert Fixture(optim.LAMB, (3.0, 4.0), lr=0.1, weight_decay=0, max_weight_norm=2**0.5).step(1.0, 1.0) == near(
        2.9, 3.9
    )
    assert Fixture(optim.LAMB, (0.0, 0.0), lr=0.1).step(1.0, 1.0) == near(-0.1, -0.1)


def test_only_lamb_can_leave_out_bias_correction():
    uncorrected = 0.1 / 0.001**0.5
    lamb = Fixture(optim.LAMB, lr=0.1, weight_decay=0, max_weight_norm=0, bias_correction=False)
    assert lamb.step(1.0) == near(1 - 0.1 * uncorrected)
    assert Fixture(optim.AdamW, lr=0.1, weight_decay=0, bias_correction=False).step(1.0) == near(0.9)


def test_rmsprop_tensorflow_variant():
    fixture = Fixture(optim.RMSprop, lr=0.1, alpha=0.5, eps=1.5, momentum=0.5, use_tf_variant=True)
    assert fixture.step(2.0) == near(0.9)  # 0.1 * 2 / sqrt(0.5 * 1 + 0.5 * 4 + 1.5)
    fixture.send(lr=0.0)
    assert fixture.step(2.0) == near(0.85)  # The old rate lives on in the velocity.


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (optim.SGD, dict(lr=0.1, weight_decay=0.1)),
        (optim.SGD, dict(lr=0.1, momentum=0.9, weight_decay=0.1, dampening=0.2)),
        (optim.SGD, dict(lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True)),
        (optim.Adam, dict(lr=0.1, weight_decay=0.1, eps=0.1)),
    ],
)
def test_scaling_and_combined_storage_change_no_result(cls, settings):
    variants = [{}, dict(loss_scaling=64.0)]
    if cls is optim.SGD and "momentum" in settings:
        variants.append(dict(loss_scaling=64.0, use_combined_accum=True, velocity_scaling=8.0))
    fixtures = [Fixture(cls, **settings, **extra) for extra in variants]
    for gradient in (0.5, -0.2, 0.3):
        expected, *others = (fixture.step(gradient) for fixture in fixtures)
        assert all(each == near(*expected) for each in others)


def test_combined_storage_takes_a_new_momentum_a_step_late():
    fixture = Fixture(optim.SGD, lr=1.0, momentum=0.5, use_combined_accum=True)
    assert fixture.step(1.0) == near(0)
    fixture.send(momentum=0.0)
    assert fixture.step(1.0) + fixture.step(1.0) == near(-1.5, -2.5)


@pytest.mark.parametrize(("ours", "theirs"), [(optim.SGD, torch.optim.SGD), (optim.AdamW, torch.optim.AdamW)])
def test_clipping_equals_clip_grad_norm(ours, theirs):
    model = mlp()
    reference = copy.deepcopy(model)
    groups = [{"params": model.net[0].parameters()}, {"params": model.net[1:].parameters()}]
    executor = poptorch.trainingModel(model, optimizer=ours(groups, lr=0.01, max_grad_norm=0.3))
    optimizer = theirs(reference.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(reference.parameters(), 0.3) and None)
    for _ in range(3):
        x, y = batch(4)
        executor(x, y)
        plain_call(reference, optimizer, x, y)
    assert_same_weights(model, reference)


def test_sgd_clips_the_scaled_gradient():
    assert Fixture(optim.SGD, lr=1.0, max_grad_norm=1.0, loss_scaling=4.0).step(0.5) == near(0.75)


def test_a_new_rate_waits_for_set_optimizer():
    fixture = Fixture(optim.SGD, lr=0.1)
    fixture.step(1.0)
    fixture.optimizer.param_groups[0]["lr"] = 0.5
    assert fixture.step(1.0) == near(0.8)
    fixture.send()
    assert fixture.step(1.0) == near(0.3)


def test_moments_survive_a_new_optimizer_object():
    fixture = Fixture(optim.SGD, lr=1.0, momentum=0.5)
    fixture.step(1.0)
    fixture.executor.setOptimizer(optim.SGD(fixture.model.parameters(), lr=2.0, momentum=0.5))
    assert fixture.step(0.0) == near(-1)


@pytest.mark.parametrize(
    ("cls", "settings", "change"),
    [
        (optim.SGD, dict(lr=0.1), dict(momentum=0.9)),
        (optim.Adam, {}, dict(lr=0.5)),
        (torch.optim.SGD, dict(lr=0.1), dict(weight_decay=0.1)),
        (torch.optim.Adam, dict(betas=(0.8, 0.9)), dict(betas=(0.7, 0.9))),
    ],
)
def test_a_constant_cannot_change(cls, settings, change):
    fixture = Fixture(cls, **settings)
    fixture.step(1.0)
    with pytest.raises(poptorch.Error, match=f"{next(iter(change))} was compiled as the constant"):
        fixture.send(**change)


def test_a_setting_can_be_made_variable():
    fixture = Fixture(optim.SGD, lr=1.0)
    fixture.optimizer.variable_attrs.markAsVariable("momentum")
    fixture.step(1.0)
    fixture.send(momentum=0.5)
    assert fixture.step(1.0) == near(-1.5)


def test_unsupported_optimizers():
    with pytest.raises(AssertionError, match="Adagrad"):
        Fixture(torch.optim.Adagrad)
    with pytest.raises(ValueError, match="amsgrad"):
        Fixture(torch.optim.Adam, amsgrad=True)
    with pytest.raises(TypeError, match="los_scaling"):
        Fixture(optim.Adam, los_scaling=2)
    fixture = Fixture(optim.Adam)
    fixture.step(1.0)
    with pytest.raises(poptorch.Error, match="cannot change to AdamW"):
        fixture.executor.setOptimizer(optim.AdamW(fixture.model.parameters()))


def test_groups_frozen_weights_and_weights_in_no_group():
    weights = {name: nn.Parameter(torch.zeros(1)) for name in ("grouped", "ungrouped", "frozen")}
    weights["frozen"].requires_grad = False
    model = Forward(lambda self, x: poptorch.identity_loss(sum(self.parameters()) * x, "sum"), **weights)
    poptorch.trainingModel(model, optimizer=optim.SGD([{"params": [model.grouped], "lr": 2.0}], lr=1.0))(torch.ones(1))
    assert [weight.item() for weight in weights.values()] == [-2, -1, 0]


def test_state_moves_between_optimizers():
    first = Fixture(optim.Adam, lr=0.1)
    assert first.optimizer.state_dict()["ipu_state"] is None
    weight = first.step(0.5)
    state = pickle.loads(pickle.dumps(first.optimizer)).state_dict()
    assert state["ipu_state"]["Accl1___weight"].tolist() == near(0.05)
    second = Fixture(optim.Adam, weight, lr=0.1)
    second.optimizer.load_state_dict(state)
    assert second.step(-0.3) == first.step(-0.3)
    with pytest.raises(RuntimeError, match="ipu_state"):
        second.optimizer.load_state_dict(torch.optim.Adam(second.model.parameters()).state_dict())


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(optim.SGD, {}), (optim.AdamW, {}), (optim.LAMB, {}), (optim.RMSprop, dict(use_tf_variant=True, momentum=0.5))],
)
def test_they_also_step_on_the_host(cls, settings):
    model = mlp()
    host = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, optimizer=cls(model.parameters(), lr=0.01, **settings))
    optimizer = cls(host.parameters(), lr=0.01, **settings)
    for _ in range(3):
        x, y = batch(4)
        executor(x, y)
        plain_call(host, optimizer, x, y)
    assert_same_weights(model, host)


def test_arguments_have_the_sdks_order_and_include_torchs():
    weights = [torch.nn.Parameter(torch.ones(1))]
    lamb = optim.LAMB(weights, 0.1, (0.8, 0.9), 1e-6, 0.0, False, 4.0, 10.0, torch.half)
    assert (lamb.bias_correction, lamb.loss_scaling, lamb.accum_type) == (False, 4, torch.half)
    assert (lamb.param_groups[0]["max_weight_norm"], lamb.first_order_momentum_accum_type) == (10, torch.float)
    assert optim.Adam(weights, foreach=False).defaults["foreach"] is False
    with pytest.raises(AssertionError, match="accum_type"):
        optim.SGD(weights, 0.1, accum_type=torch.double)
    with pytest.raises(ValueError, match="maximize"):
        Fixture(optim.SGD, lr=0.1, maximize=True)


def test_device_state_appears_on_compiling_and_a_misplaced_setting_warns(caplog):
    model = mlp()
    optimizer = optim.AdamW([{"params": model.parameters(), "loss_scaling": 8.0}])
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    assert "loss_scaling has no effect in a parameter group" in caplog.text
    caplog.clear()
    poptorch.trainingModel(copy.deepcopy(model), poptorch.Options().relaxOptimizerAttributesChecks(), optimizer)
    assert caplog.text == ""
    assert optimizer.state_dict()["ipu_state"] is None
    executor.compile(*batch(2))
    assert torch.equal(optimizer.state_dict()["ipu_state"]["Accl1___net.0.bias"], torch.zeros(8))


def test_state_that_the_device_will_not_use_is_reported(caplog):
    model = mlp()
    scaled = poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, loss_scaling=0.1)
    poptorch.trainingModel(model, None, scaled).compile(*batch(2))
    scaled.load_state_dict(scaled.state_dict())
    assert not caplog.text
    poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).load_state_dict(scaled.state_dict())
    assert "saved with loss_scaling=0.1" in caplog.text

    model = mlp()
    stepped = torch.optim.Adam(model.parameters())
    plain_call(model, stepped, *batch(2))
    poptorch.trainingModel(model, None, stepped)
    assert "steps on the host" in caplog.text
