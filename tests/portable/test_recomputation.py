"""`torch.utils.checkpoint`, and other code that repeats a part of forward or its random draws."""

import copy

import pytest
import torch
from helpers import Forward, WithLoss, assert_close, assert_same_weights, batch, options, plain_call
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from ipu_core.portable import poptorch
from ipu_core.portable.profiling.tracing import take_survey

CHOICE = {"use_reentrant": False} if torch.__version__ >= "2.1" else {}
CALLS = {
    "reentrant": lambda net, x: checkpoint(net, x, use_reentrant=True),
    "not reentrant": lambda net, x: checkpoint(net, input=x, use_reentrant=False),
    "through the module": lambda net, x: torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False),
    "sequential": lambda net, x: checkpoint_sequential(net, 2, x, **CHOICE),
}


def around(call, *layers):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), *layers, nn.Tanh(), nn.Linear(8, 3))
    return WithLoss(Forward(lambda self, x: call(self.net, self.first(x)), first=nn.Linear(5, 8), net=net))


def executor_for(model):
    return poptorch.trainingModel(model, options(1, 2).randomSeed(1), torch.optim.SGD(model.parameters(), lr=0.5))


@pytest.mark.parametrize("name", CALLS)
def test_a_checkpointed_model_trains_as_in_eager_pytorch(name):
    model, (x, y) = around(CALLS[name]), batch(8)
    plain, executor = copy.deepcopy(model), executor_for(model)
    for _ in range(20):  # Eager's turn comes after tracing, so it also shows that torch's checkpoint is put back.
        losses = executor(x, y)[0]
        assert_close(losses, plain_call(plain, torch.optim.SGD(plain.parameters(), lr=0.5), x, y, micro_batches=2))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("name", CALLS)
def test_dropout_and_batch_norm_give_the_bits_of_a_plain_call(name):
    models = [around(call, nn.BatchNorm1d(8), nn.Dropout()) for call in (CALLS[name], lambda net, x: net(x))]
    x, y = batch(8)
    for executor in map(executor_for, models):
        for _ in range(3):
            executor(x, y)
    assert_same_weights(*models, tolerance=0)


@pytest.mark.parametrize("name", CALLS)
def test_the_planner_sees_a_plain_call(name):
    def seen(call):
        model = around(call, nn.BatchNorm1d(8), nn.Dropout())
        survey = take_survey(model, model, batch(4))
        return [each.function for each in survey.operations], survey.sizes

    assert seen(CALLS[name]) == seen(lambda net, x: net(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_eager_pytorch_still_recomputes_after_a_trace(reentrant):
    executor_for(around(CALLS["reentrant"]))(*batch(8))
    runs = []
    checkpoint(
        lambda x: runs.append(1) or x.sin(), torch.ones(1, requires_grad=True), use_reentrant=reentrant
    ).backward()
    assert len(runs) == 2


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, net, x):
        ctx.net, ctx.x, ctx.generator = net, x, torch.get_rng_state()
        return net(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.generator)
            ctx.net(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.Dropout(), "calls torch.set_rng_state"), (nn.Identity(), "gradient of net.net.0.weight would be lost")],
)
def test_a_hand_written_checkpoint_is_refused(layer, message):
    with pytest.raises(poptorch.Error, match=message):
        executor_for(around(OwnCheckpoint.apply, layer))(*batch(8))


@pytest.mark.parametrize("draws", [True, False])
def test_seeding_in_forward_is_warned_of_if_a_draw_follows(draws, monkeypatch):
    def forward(self, x):
        x = x + torch.rand(2)
        torch.manual_seed(1)
        return x + torch.rand(2) if draws else x

    warnings = []
    monkeypatch.setattr(poptorch._logging.logger, "warning", warnings.append)
    poptorch.inferenceModel(Forward(forward))(torch.ones(2))
    assert ["torch.manual_seed" in each for each in warnings] == [True] * draws


def test_a_generator_of_the_users_is_refused_by_name():
    model = Forward(lambda _, x: x + torch.rand(2, generator=torch.Generator()))
    with pytest.raises(poptorch.Error, match=r"gives rand a torch\.Generator"):
        poptorch.inferenceModel(model)(torch.ones(2))
