"""The device's own copy of the weights, buffers and random streams."""

import copy
import gc
import pickle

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
