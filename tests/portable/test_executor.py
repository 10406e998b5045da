"""Compiling once, and the device's own copy of the weights."""

import copy
import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, batch, mlp, options, plain_call
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch


def trained_pair():
    model = mlp()
    reference = copy.deepcopy(model)
    held = model.net[0].weight
    executor = poptorch.trainingModel(model)
    x, y = batch(4)
    executor(x, y)
    plain_call(reference, torch.optim.SGD(reference.parameters(), lr=0.01), x, y)
    return executor, reference, held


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
        (lambda _, x: x * x.sum().item(), r"reads a tensor's value.*test_executor.py:\d+"),
        (lambda _, x: x if x.sum() > 0 else -x, r"reads a tensor's value.*test_executor.py:\d+"),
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


def test_there_is_no_gradient_on_the_host():
    model = mlp()
    loss, _ = poptorch.trainingModel(model)(*batch(4))
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(poptorch.Error, match="backward"):
        loss.backward()
    assert b"ipu_core" not in pickle.dumps(loss)


@pytest.mark.parametrize(
    "read",
    [
        lambda model, held: held,
        lambda model, held: model.net[0].weight.data,
        lambda model, held: model.state_dict()["net.0.weight"],
        lambda model, held: copy.deepcopy(model).net[0].weight,
        lambda model, held: pickle.loads(pickle.dumps(model)).net[0].weight,
        lambda model, held: (model.net[0](torch.eye(5)) - model.net[0].bias).T,
    ],
)
def test_the_module_is_current_however_it_is_read(read):
    executor, reference, held = trained_pair()
    model = executor.model
    del executor
    gc.collect()
    assert torch.allclose(read(model, held), reference.net[0].weight, atol=1e-6)
    assert type(held) is nn.Parameter


def test_host_edits_go_unnoticed_until_they_are_sent():
    executor, reference, _ = trained_pair()
    other, (x, y) = mlp(), batch(4)
    executor.model.load_state_dict(other.state_dict())
    assert_close(executor(x, y)[0], reference(x, y)[0].detach())
    executor.load_state_dict(other.state_dict())
    assert_close(executor(x, y)[0], other(x, y)[0].detach())


def test_an_explicit_upload_discards_unread_progress():
    executor, (x, y) = poptorch.trainingModel(mlp()), batch(4)
    first = executor(x, y)[0]
    executor.copyWeightsToDevice()
    assert executor(x, y)[0] == first != executor(x, y)[0]


def test_inference_follows_training():
    training, (x, y) = poptorch.trainingModel(mlp()), batch(4)
    inference = poptorch.inferenceModel(training)
    for _ in range(3):
        assert_close(inference(x, y)[0], training(x, y)[0])


def counter():
    model = Forward(lambda self, x: self.count.add_(x.sum()) * 1)
    model.register_buffer("count", torch.zeros(1))
    return model


def test_inference_keeps_its_buffers_until_asked():
    model = counter()
    executor = poptorch.inferenceModel(model, options(iterations=2))
    assert [executor(torch.ones(2)).tolist() for _ in range(2)] == [[1, 2], [3, 4]]
    assert model.count == 0
    executor.copyWeightsToHost()
    assert model.count == 4


def test_replicas_need_leave_to_keep_their_own_buffers():
    x = torch.tensor([1.0, 10.0, 1.0, 10.0])
    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        poptorch.inferenceModel(counter(), options(2, replicas=2))(x)
    assert poptorch.inferenceModel(counter(), options(2, replicas=2).broadcastBuffers(False))(x).tolist() == [
        1,
        10,
        2,
        20,
    ]


def test_a_buffer_cannot_be_rebound():
    def rebind(self, x):
        self.count = self.count + x
        return x

    model = counter()
    model.function = rebind
    with pytest.raises(poptorch.Error, match="rebinds or deletes count"):
        poptorch.inferenceModel(model)(torch.ones(1))


def test_a_module_is_wrapped_for_training_once():
    executor, _, _ = trained_pair()
    model = executor.model
    with pytest.raises(RuntimeError, match="already wrapped"):
        poptorch.trainingModel(model)
    poptorch.trainingModel(copy.deepcopy(model))
    model.destroy()
    assert not executor.isCompiled()
    poptorch.trainingModel(model)


@pytest.mark.parametrize("cls", [torch.optim.Adam, poptorch.optim.Adam])
@pytest.mark.parametrize("pause", ["detachFromDevice", "destroy"])
def test_training_goes_on_after_a_pause(pause, cls):
    model, (x, y) = mlp(), batch(4)
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, optimizer=cls(model.parameters()))
    optimizer = torch.optim.Adam(reference.parameters())
    for _ in range(3):
        executor(x, y)
        getattr(executor, pause)()
        assert not executor.isAttachedToDevice()
        plain_call(reference, optimizer, x, y)
    assert_same_weights(model, reference, 1e-6)


def test_attaching_and_detaching_twice_are_errors():
    executor, _, _ = trained_pair()
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        executor.detachFromDevice()


def test_an_offline_target_compiles_but_does_not_run():
    executor = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().useOfflineIpuTarget())
    executor.compile(torch.ones(1))
    with pytest.raises(AssertionError, match="offline"):
        executor(torch.ones(1))


def test_dropout_has_a_seeded_stream_of_its_own():
    def masks(seed, host_draws):
        executor = poptorch.inferenceModel(nn.Dropout(), options(iterations=2).randomSeed(seed))
        results = []
        for _ in range(2):
            torch.rand(host_draws)
            host = torch.get_rng_state()
            results += executor(torch.ones(2, 64)).tolist()
            assert torch.equal(host, torch.get_rng_state())
        return results

    assert masks(1, host_draws=1) == masks(1, host_draws=9) != masks(2, host_draws=1)
    assert len({tuple(mask) for mask in masks(1, 1)}) == 4


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(torch.ones(64)),
        lambda x: torch.rand(64),
        lambda x: torch.randn_like(torch.ones(64)),
        lambda x: torch.bernoulli(torch.full((64,), 0.5)),
        lambda x: torch.empty(64).normal_(),
        lambda x: torch.empty(64).uniform_(),
        lambda x: F.gumbel_softmax(torch.zeros(64), dim=0),
        lambda x: torch.randint(9, (64,)),
    ],
)
def test_each_micro_batch_draws_its_own_random_numbers(draw):
    executor = poptorch.inferenceModel(Forward(lambda _, x: x + draw(x)), options(iterations=4))
    host = torch.get_rng_state()
    assert len({tuple(row) for row in executor(torch.zeros(4, 64)).tolist()}) == 4
    assert torch.equal(host, torch.get_rng_state())


def test_weights_loaded_into_training_reach_inference():
    training, other, (x, y) = trained_pair()[0], mlp(), batch(4)
    inference = poptorch.inferenceModel(training)
    inference(x, y)
    training.load_state_dict(other.state_dict())
    assert_close(inference(x, y)[0], other(x, y)[0].detach())


def test_tensors_that_tracing_would_lose_are_refused():
    def set_data(self, x):
        self.count.data = self.count.data + x
        return x

    model, x = counter(), torch.ones(1)
    model.function = set_data
    with pytest.raises(poptorch.Error, match=r"rebinds a tensor's \.data"):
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
