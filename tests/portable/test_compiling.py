"""Compiling once: what a trace sees, refuses and reports."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, batch, mlp, options
from torch import nn

from ipu_core.portable import poptorch


def with_a_count(forward):
    model = Forward(forward)
    model.register_buffer("count", torch.zeros(1))
    return model


def test_forward_runs_once_and_knows_it_is_traced():
    seen = []
    model = Forward(lambda _, x: seen.append(poptorch.isRunningOnIpu()) or x + 1)
    executor = poptorch.inferenceModel(model, options(iterations=2))
    assert [executor(torch.full((2,), value)).tolist() for value in (1.0, 2.0)] == [[2, 2], [3, 3]]
    model(torch.ones(1))
    assert seen == [True, False]


def test_the_top_flag_is_read_when_wrapping_and_the_others_when_compiling():
    child = Forward(lambda self, x: x + self.training)
    model = Forward(lambda self, x: self.child(x) + 10 * self.training, child=child)
    executor = poptorch.inferenceModel(model)
    model.eval()
    assert executor(torch.zeros(1)) == 10
    model.train()
    assert executor(torch.zeros(1)) == 10


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x * x.sum().item(), r"reads a tensor's value.*test_compiling.py:\d+"),
        (lambda _, x: x if x.sum() > 0 else -x, r"reads a tensor's value.*test_compiling.py:\d+"),
        (lambda _, x: torch.tensor(x.tolist()), "reads a tensor's value"),
        (lambda _, x: x[x > 0], "shape depends on data"),
        (lambda _, x: x.nonzero(), "shape depends on data"),
        (lambda _, x: x[:0].sum(), "zero-sized"),
        (lambda _, x: x.bfloat16(), "bfloat16"),
    ],
)
def test_what_the_ipu_cannot_compile(forward, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(Forward(forward))(torch.ones(2))


def test_a_failed_compilation_leaves_the_module_as_it_was():
    model = Forward(lambda self, x: self.linear(x).item(), linear=nn.Linear(1, 1))
    weight = model.linear.weight
    with pytest.raises(poptorch.Error):
        poptorch.inferenceModel(model)(torch.ones(1))
    assert model.linear.weight is weight


@pytest.mark.lax
def test_compile_changes_no_weights_and_runs_the_hooks():
    model, events = mlp(), []
    before = copy.deepcopy(model)
    executor = poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error, match="compiled"):
        executor.copyWeightsToHost()
    with poptorch.registerPreCompileHook(lambda: events.append(executor.isCompiled())):  # noqa: SIM117
        with poptorch.registerPostCompileHook(lambda: events.append(executor.isCompiled())):
            executor.compile(*batch(4))
            executor.compile(*batch(4))
    assert events == [False, True]
    assert_same_weights(model, before, 0)


def test_a_buffer_cannot_be_rebound():
    def rebind(self, x):
        self.count = self.count + x
        return x

    model = with_a_count(rebind)
    with pytest.raises(poptorch.Error, match="rebinds or deletes count"):
        poptorch.inferenceModel(model)(torch.ones(1))


def test_an_offline_target_compiles_but_does_not_run():
    executor = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().useOfflineIpuTarget())
    executor.compile(torch.ones(1))
    with pytest.raises(AssertionError, match="offline"):
        executor(torch.ones(1))


def test_an_augmented_assignment_to_data_is_blamed_on_data_and_the_advice_works():
    def through_data(self, x):
        self.w.data *= x
        return self.w * 1

    def as_advised(self, x):
        with torch.no_grad():
            self.w.mul_(x)
        return self.w * 1

    w, x = nn.Parameter(torch.ones(1)), torch.full((1,), 0.5)
    with pytest.raises(poptorch.Error, match=r"`w\.data \*= x` do\. Leave out \.data"):
        poptorch.inferenceModel(Forward(through_data, w=w))(x)
    executor = poptorch.inferenceModel(Forward(as_advised, w=w))
    assert [executor(x).item() for _ in range(2)] == [0.5, 0.25]


def test_tensors_that_tracing_would_lose_are_refused():
    def set_data(self, x):
        self.count.data = self.count.data + x
        return x

    model, x = with_a_count(set_data), torch.ones(1)
    with pytest.raises(poptorch.Error, match=r"assigns to a tensor's \.data"):
        poptorch.inferenceModel(model)(x)
    with pytest.raises(poptorch.Error, match="output has tensors inside a SimpleNamespace"):
        poptorch.inferenceModel(Forward(lambda _, x: SimpleNamespace(y=x)))(x)
    with pytest.raises(poptorch.Error, match="input has tensors inside a SimpleNamespace"):
        poptorch.inferenceModel(Forward(lambda _, box: box.x))(SimpleNamespace(x=x))
    cache = {}
    caching = Forward(lambda _, x: x + cache.setdefault("table", torch.ones(1)))
    poptorch.inferenceModel(caching)(x)
    with pytest.raises(poptorch.Error, match="an earlier compilation left behind"):
        poptorch.inferenceModel(caching)(x)


@pytest.mark.parametrize(
    ("constant", "edit"),
    [(np.ones(1), lambda array: array.fill(2)), (SimpleNamespace(rate=1), lambda each: setattr(each, "rate", 2))],
)
def test_a_constant_that_is_edited_in_place_is_reported_once(constant, edit, caplog):
    executor = poptorch.inferenceModel(Forward(lambda _, x, constant: x))
    executor(torch.ones(1), constant)
    assert not caplog.text
    edit(constant)
    for _ in range(2):
        executor(torch.ones(1), constant)
    assert caplog.text.count("keeps its first value") == 1


def test_gradient_hooks_and_collected_tensors_are_reported(caplog):
    model = mlp()
    model.seen = ["before"]
    model.net.register_forward_hook(lambda _, inputs, output: model.seen.append(output))
    model.net[0].bias.register_hook(torch.zeros_like)
    poptorch.trainingModel(model)(*batch(2))
    assert model.seen == ["before"]
    assert "puts in seen is dropped" in caplog.text and "hooks of net.0.bias have no effect" in caplog.text


def test_an_error_of_the_whole_graph_names_no_line():
    with pytest.raises(poptorch.Error, match="find a loss") as refusal:
        poptorch.trainingModel(nn.Linear(1, 1))(torch.ones(1))
    assert refusal.value.location == ""


@pytest.mark.lax
def test_a_weight_outside_the_model_is_reported(caplog):
    outside = nn.Linear(1, 3, bias=False)
    model = Forward(lambda self, x: poptorch.identity_loss(outside(self.own(x)), "sum"), own=nn.Linear(1, 1))
    poptorch.trainingModel(model)(torch.ones(1))
    assert caplog.text.count("not trained") == 1 and "(3, 1)" in caplog.text


def test_the_hosts_autocast_and_default_dtype_change_nothing():
    model, (x, y) = mlp(), batch(4)
    first, second, third = (poptorch.trainingModel(copy.deepcopy(model)) for _ in range(3))
    expected = [first(x, y) for _ in range(2)]
    with torch.autocast("cpu"):
        assert_close([second(x, y) for _ in range(2)], expected, tolerance=0)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close([third(x, y) for _ in range(2)], expected, tolerance=0)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
